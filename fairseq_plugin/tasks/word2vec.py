"""`notes_word2vec`: learns word vectors from each word's context."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from fairseq.criterions import FairseqCriterion
from fairseq.optim import FairseqOptimizer
from fairseq.tasks import register_task
from omegaconf import II
from torch import Tensor, nn

from fairseq_plugin.datasets.word2vec import SPAN_LENGTH, BlockDataset
from fairseq_plugin.generation.generator import Sample
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.models.config import ConfigSection
from fairseq_plugin.models.word2vec import NotesWord2VecModel
from fairseq_plugin.optim.adagrad import NotesAdagrad
from fairseq_plugin.tasks.monolingual import MonolingualConfig, MonolingualTask
from fairseq_plugin.text.vocabulary import is_text_symbol
from fairseq_plugin.training.defaults import Flags, count_training_tokens
from fairseq_plugin.utils.errors import InputError

MAX_BATCH_TOKENS = 1 << 16
MIN_UPDATES_PER_EPOCH = 100
LEARNING_RATES = {"notes_cbow": 0.4, "notes_skipgram": 0.35}


@dataclass
class NotesWord2VecTaskConfig(MonolingualConfig):
    subsample: float = field(
        default=1e-3, metadata={"help": "subsample words with a higher relative frequency than this; 0 disables it"}
    )
    seed: int = II("common.seed")


@register_task("notes_word2vec", dataclass=NotesWord2VecTaskConfig)
class NotesWord2VecTask(MonolingualTask):
    model_classes = (NotesWord2VecModel,)
    subcommand = "similar"
    scorer_name = "notes_accuracy"
    min_count = 1

    @classmethod
    def get_training_defaults(cls, user_flags: Flags) -> dict[str, Any]:
        defaults = {"criterion": "notes_negative_sampling", "optimizer": "notes_adagrad", "clip_norm": 0.0}
        if "batch_size" not in user_flags:
            epoch_tokens = count_training_tokens(user_flags)[0]
            defaults["max_tokens"] = min(max(epoch_tokens // MIN_UPDATES_PER_EPOCH, SPAN_LENGTH), MAX_BATCH_TOKENS)
        if user_flags.get("optimizer", "notes_adagrad") == "notes_adagrad":
            defaults["lr"] = [LEARNING_RATES[user_flags["arch"]]]
        return {**defaults, "required_batch_size_multiple": 1}

    def build_model(self, cfg: ConfigSection, from_checkpoint: bool = False) -> NotesModel:
        model = super().build_model(cfg, from_checkpoint)
        self.min_count = max(model.options["min_count"], 1)
        return model

    def train_step(
        self,
        sample: Sample,
        model: nn.Module,
        criterion: FairseqCriterion,
        optimizer: FairseqOptimizer,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, int, dict[str, Any]]:
        # fairseq's other optimizers require dense gradients, and so do its data-parallel wrappers of the model.
        if isinstance(model, NotesWord2VecModel):
            model.has_sparse_gradients = isinstance(optimizer, NotesAdagrad)
        return super().train_step(sample, model, criterion, optimizer, *args, **kwargs)

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **unused: object) -> None:
        vocabulary = self.require_vocabularies().source
        is_text = np.array([is_text_symbol(symbol) for symbol in vocabulary.symbols])
        counts = np.array(vocabulary.counts)
        counts[~is_text | (counts < self.min_count)] = 0
        if np.count_nonzero(counts) < 2:
            raise InputError(
                f"{self.cfg.data} has fewer than 2 words that occur at least --min-count {self.min_count} times; "
                "lower --min-count or add text"
            )
        tokens = self.load_flat_corpus(self.get_data_directory(split, epoch) / split, combine).tokens
        is_training = split == self.cfg.train_subset
        self.datasets[split] = BlockDataset(tokens, counts, self.cfg.subsample, self.cfg.seed, is_training)

    def build_generator(self, *args: object, **kwargs: object) -> NoReturn:
        raise InputError("--task notes_word2vec does not generate text; use fairseq-plugin similar, embed or export")

    def build_interactive_handler(self, *args: object, **kwargs: object) -> NoReturn:
        self.build_generator()
