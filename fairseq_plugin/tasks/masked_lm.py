"""`notes_masked_lm`: masked language modelling with whole-word masking."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models import BaseFairseqModel
from fairseq.tasks import register_task
from omegaconf import II
from torch import Tensor

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.data.masking import (
    DEFAULT_MASK_PROB,
    DEFAULT_TOKENS_PER_SAMPLE,
    WordMasker,
    create_masking_rng,
    split_into_chunks,
)
from fairseq_plugin.datasets.monolingual import ExampleDataset
from fairseq_plugin.generation.bpe_adapter import BpeAdapter
from fairseq_plugin.generation.interactive import InteractiveHandler, InteractiveResult
from fairseq_plugin.models.bert import NotesBertModel
from fairseq_plugin.pipelines.fill_mask import FillMaskPipeline
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.tasks.encoder import EncoderTask, get_single_model
from fairseq_plugin.tasks.monolingual import MonolingualConfig
from fairseq_plugin.training.defaults import Flags, get_token_batch_defaults
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import BOS, EOS, PAD


@dataclass
class NotesMaskedLMConfig(MonolingualConfig):
    tokens_per_sample: int = field(
        default=DEFAULT_TOKENS_PER_SAMPLE, metadata={"help": "maximum sample length; longer lines are split evenly"}
    )
    mask_prob: float = field(default=DEFAULT_MASK_PROB, metadata={"help": "fraction of the words to predict"})
    leave_unmasked_prob: float = field(
        default=0.1, metadata={"help": "probability that training leaves a selected word unmasked"}
    )
    random_token_prob: float = field(
        default=0.1, metadata={"help": "probability that training replaces a selected word with random tokens"}
    )
    seed: int = II("common.seed")


@register_task("notes_masked_lm", dataclass=NotesMaskedLMConfig)
class NotesMaskedLMTask(EncoderTask):
    model_classes = (NotesBertModel,)
    subcommand = "fill-mask"
    metrics = "loss", "nll_loss", "ppl", "accuracy"

    @classmethod
    def get_training_defaults(cls, user_flags: Flags) -> dict[str, Any]:
        # Few tokens of a batch are predicted, so the gradient is noisier than a translator's and needs a lower
        # learning rate.
        defaults = {
            **get_token_batch_defaults(user_flags, muon_lr=2e-3),
            "criterion": "notes_cross_entropy",
            "dropout": 0.0,
        }
        return {**defaults, "weight_decay": 0.05} if defaults["optimizer"] == "notes_muon" else defaults

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **kwargs: object) -> None:
        """Training masks are resampled in each epoch. Other splits have fixed masks, and mask every selected word."""
        cfg = self.cfg
        seed = cfg.seed
        is_training = split == cfg.train_subset
        lines = self.load_binarized_dataset(self.get_data_directory(split, epoch) / split, combine)
        replacement_probs = (cfg.leave_unmasked_prob, cfg.random_token_prob) if is_training else (0.0, 0.0)
        masker = WordMasker(self.require_vocabularies().source, cfg.mask_prob, *replacement_probs)

        # Each line is chunked without its </s>. Each chunk then gets <s> and </s>.
        sample_length = min(cfg.tokens_per_sample, self.position_limit or cfg.tokens_per_sample)
        if sample_length < 3:
            raise InputError(f"--tokens-per-sample and --max-positions must be at least 3, got {sample_length}")
        line_indices, starts, ends = split_into_chunks(np.asarray(lines.sizes, np.int64) - 1, sample_length - 2)

        def get_example(index: int) -> tuple[Tensor, Tensor]:
            tokens = lines[line_indices[index]].numpy()[starts[index] : ends[index]]
            rng = create_masking_rng(seed, index, dataset.epoch if is_training else 0)
            inputs, targets = masker.mask_words(tokens, rng)
            return torch.from_numpy(np.r_[BOS, inputs, EOS]), torch.from_numpy(np.r_[PAD, targets, PAD])

        dataset = self.datasets[split] = ExampleDataset(ends - starts + 2, get_example)

    def build_interactive_handler(
        self, models: Sequence[BaseFairseqModel], flags: GenerationConfig, bpe_adapter: BpeAdapter, **options: object
    ) -> InteractiveHandler:
        pipeline = self.get_pipeline(FillMaskPipeline, get_single_model(models), bpe_adapter)

        def handle_lines(lines: list[str], batch_options: BatchOptions) -> list[InteractiveResult]:
            results = pipeline.fill_masks(lines, batch_options)
            return [
                InteractiveResult(pipeline.encode(line), [(text, _build_hypothesis(tokens, log_probs))])
                for line, (text, tokens, log_probs) in zip(lines, results, strict=True)
            ]

        return handle_lines

    def predict_batch(
        self, model: BaseFairseqModel, sample: dict[str, Any]
    ) -> tuple[list[Hypothesis], list[tuple[int, int]]]:
        """Returns a hypothesis for each row and, if the sample has targets, its (correct, masked) token counts."""
        tokens = sample["net_input"]["src_tokens"]
        mask_id = self.require_vocabularies().source.mask_id
        filled_tokens, log_probs = model.network.fill_masks(tokens, mask_id)
        counts = []
        if sample.get("target") is not None:
            is_masked = tokens == mask_id
            correct_counts = (is_masked & (filled_tokens == sample["target"])).sum(1)
            counts = list(zip(correct_counts.tolist(), is_masked.sum(1).tolist(), strict=True))
            # fairseq-generate prints the target after this step, so it gets the whole sentence instead of padding.
            sample["target"] = torch.where(sample["target"] == PAD, tokens, sample["target"])
        hypotheses = [
            _build_hypothesis(row_tokens[non_padding_mask].tolist(), row_log_probs[non_padding_mask].tolist())
            for row_tokens, row_log_probs, non_padding_mask in zip(filled_tokens, log_probs, tokens != PAD, strict=True)
        ]
        return hypotheses, counts


def _build_hypothesis(tokens: list[int], log_probs: list[float]) -> Hypothesis:
    """The score is the mean log-probability over the masked positions."""
    score = sum(log_probs) / max(int(np.count_nonzero(log_probs)), 1)
    return Hypothesis(score, np.array(tokens, np.int64), np.cumsum(log_probs, dtype=np.float32), False)
