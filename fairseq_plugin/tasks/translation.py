"""`notes_translation`: validation, generation and BLEU. language_pair.py has the data side."""

import logging
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Optional

import numpy as np
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.data import Dictionary, FairseqDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer
from fairseq.tasks import register_task
from sacrebleu.metrics import BLEU, BLEUScore
from torch import Tensor

from fairseq_plugin.evaluation.bleu import build_bleu
from fairseq_plugin.generation.bpe_adapter import BpeAdapter
from fairseq_plugin.generation.generator import FairseqHypothesis, Sample
from fairseq_plugin.generation.interactive import InteractiveHandler
from fairseq_plugin.generation.translation import GeneratorSearch, TranslationGenerator
from fairseq_plugin.generation.translation_pipeline import TranslationInteractiveHandler, generate_with_segmentation
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.models.config import ConfigSection, config_field
from fairseq_plugin.models.lstm import NotesLstmModel
from fairseq_plugin.models.transformer import NotesTransformerModel
from fairseq_plugin.models.translator import NotesTranslator
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids, resolve_direction
from fairseq_plugin.pipelines.translation.pipeline import TranslationPipeline
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary
from fairseq_plugin.pipelines.translation_search import TranslationSearch
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.tasks.language_pair import PairTask, PairTaskConfig
from fairseq_plugin.text.languages import is_text_to_text
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.training.defaults import Flags
from fairseq_plugin.training.directions import add_direction_metrics, reduce_direction_metrics
from fairseq_plugin.training.translation_defaults import get_translation_defaults
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD

logger = logging.getLogger(__name__)


@dataclass
class NotesTranslationConfig(PairTaskConfig):
    sacrebleu_tokenizer: Optional[str] = config_field("sacreBLEU's tokenizer (default: chosen by the target language)")
    sacrebleu_lowercase: bool = config_field("compute case-insensitive BLEU", False)
    sacrebleu_char_level: bool = config_field("compute character-level BLEU", False)
    as_is: bool = config_field(
        "for fairseq-interactive: skip sentence splitting, preprocessing and postprocessing", False
    )
    fast: bool = config_field("decode with quantization and beam pruning, at a cost of up to about 0.2 BLEU", False)
    no_graphs: bool = config_field("on a GPU, use upstream fairseq's training step instead of CUDA graphs", False)
    glossary: Optional[str] = config_field("for fairseq-interactive: a table of source terms and their target terms")


@register_task("notes_translation", dataclass=NotesTranslationConfig)
class NotesTranslationTask(PairTask):
    model_classes = NotesTransformerModel, NotesLstmModel
    scorer_name = "notes_bleu"
    subcommand = "translate"
    metrics = "loss", "nll_loss", "ppl", "bleu"

    def __init__(self, cfg: NotesTranslationConfig, src_dict: Dictionary, tgt_dict: Dictionary) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        self.current_references: list[str] | None = None  # the raw references of the dataset being iterated
        if len(src_dict) > src_dict.nspecial:
            self.vocabularies = NotesTranslator.read_vocabularies(self)
            self.scorer_context.bleu = self._build_bleu(cfg.target_lang)
            if is_text_to_text(self.vocabularies.languages):
                self.subcommand = "generate"

    def _build_bleu(self, target_language: str) -> BLEU:
        if self.cfg.sacrebleu_char_level:
            tokenizer = "char"
        elif self.cfg.eval_tokenized_bleu:
            tokenizer = "none"
        else:
            tokenizer = self.cfg.sacrebleu_tokenizer
        return build_bleu(target_language, tokenizer, self.cfg.sacrebleu_lowercase)

    @classmethod
    def get_training_defaults(cls, user_flags: Flags) -> dict[str, Any]:
        return get_translation_defaults(user_flags)

    def validate_checkpoint_vocabularies(self, saved_vocabularies: Vocabularies) -> None:
        if saved_vocabularies.target is None:
            raise InputError("the checkpoint is not a translator; pass the --task that it was trained with")

    def valid_step(
        self, sample: Sample, model: NotesTranslator, criterion: FairseqCriterion
    ) -> tuple[Tensor, int, dict[str, Any]]:
        loss, sample_size, logging_output = super().valid_step(sample, model, criterion)
        if self.directions:
            direction = sample["net_input"]["directions"][0]
            logging_output = add_direction_metrics(logging_output, direction, self.directions)
        return loss, sample_size, logging_output

    def reduce_metrics(self, logging_outputs: list[dict[str, Any]], criterion: FairseqCriterion) -> None:
        super().reduce_metrics(logging_outputs, criterion)
        reduce_direction_metrics(logging_outputs, self.directions)

    def format_validation_example(self, model: NotesModel, split: str) -> list[str]:
        """Returns the source of median length in `split`, and its greedy translation."""
        dataset = self.dataset(split)
        vocabularies = self.require_vocabularies()
        assert vocabularies.target is not None
        example = dataset[int(np.argsort(dataset.src_sizes, kind="stable")[len(dataset) // 2])]
        direction = dataset.collater([example])["net_input"].get("directions", model.directions)[0]
        source_ids = example["source"][:-1].tolist()
        options = SearchOptions(**{**model.inference_config.generation_defaults, "beam": 1})
        search = TranslationSearch(model.get_backend(), model.special_ids_by_direction[direction], options)
        (hypotheses,) = search([source_ids])
        return [
            f"{direction[0]}: {vocabularies.source.decode(source_ids)}",
            f"{direction[1]}: {vocabularies.target.decode(hypotheses[0].tokens)}",
        ]

    def get_batch_iterator(
        self, dataset: FairseqDataset, max_tokens: int | None = None, **kwargs: Any
    ) -> EpochBatchIterator:
        self.current_references = self.raw_references.get(dataset)
        if self.cfg.decoded_with:
            kwargs["max_positions"] = None  # `inference_step` segments a line over the limit
        return super().get_batch_iterator(dataset, max_tokens, **kwargs)

    def build_generator(
        self, models: Sequence[NotesTranslator], args: ConfigSection, *extra_args: Any, **kwargs: Any
    ) -> TranslationGenerator | SequenceScorer:
        if isinstance(args, Namespace):  # --eval-bleu-args, which has only the flags that the user set
            args = Namespace(**models[0].inference_config.get_generation_defaults(vars(args)), **vars(args))
        metadata = models[0].loaded_metadata
        if self.cfg.decoded_with and self.datasets and metadata and metadata.inference_config.has_language_tokens():
            # Raises InputError if the checkpoint does not support the data's direction.
            resolve_direction(metadata.inference_config, self.require_vocabularies(), None, None)
        upstream_generator = super().build_generator(models, args, *extra_args, **kwargs)
        if getattr(args, "print_alignment", None):
            for model in models:
                model.decoder.need_attn = True
        if not isinstance(upstream_generator, SequenceGenerator):  # --score-reference
            return upstream_generator
        return TranslationGenerator(models, args, upstream_generator, self.cfg.fast)

    def build_interactive_handler(
        self, models: list[Any], flags: ConfigSection, bpe_adapter: BpeAdapter, **options: Any
    ) -> InteractiveHandler:
        """`options` overrides the task's as_is, glossary, source_lang and target_lang."""
        if flags.score_reference:
            raise InputError("--score-reference requires the references of a data directory; use fairseq-generate")
        option_names = "as_is", "glossary", "source_lang", "target_lang"
        options = {name: getattr(self.cfg, name) for name in option_names} | options
        generator = self.build_generator(models, flags)
        backend = generator.get_backend() if generator.is_single_model else None
        pipeline = self.get_pipeline(TranslationPipeline, models[0], bpe_adapter, backend)
        direction = resolve_direction(
            pipeline.inference_config, pipeline.vocabularies, options["source_lang"], options["target_lang"]
        )
        glossary = options["glossary"] and Glossary.from_source(options["glossary"], direction, self.cfg.encoding)
        special_ids = build_special_token_ids(pipeline.inference_config, pipeline.vocabularies, direction)
        search = GeneratorSearch(generator, special_ids)
        return TranslationInteractiveHandler(pipeline, search, flags, direction, options["as_is"], glossary)

    def inference_step(
        self,
        generator: TranslationGenerator | SequenceScorer,
        models: Sequence[NotesTranslator],
        sample: Sample,
        **kwargs: Tensor | None,
    ) -> list[list[FairseqHypothesis]]:
        self.scorer_context.entries = deque(self._get_raw_references(sample))
        max_source_positions, max_target_positions = models[0].max_positions()
        is_scoring = not isinstance(generator, TranslationGenerator)
        source = sample["net_input"]["src_tokens"]
        is_target_too_long = is_scoring and sample["target"].shape[1] > max_target_positions
        if source.shape[1] <= max_source_positions and not is_target_too_long:
            nbest_lists = super().inference_step(generator, models, sample, **kwargs)
        elif is_scoring or any(value is not None for value in kwargs.values()) or models[0].decoder.need_attn:
            raise InputError(
                f"a line exceeds the model's position limit ({max_source_positions} source and {max_target_positions} "
                "target tokens), and --print-alignment, --prefix-size and --score-reference do not support splitting it"
            )
        elif is_text_to_text(self.require_vocabularies().languages):
            raise InputError(
                f"an input exceeds the model's position limit of {max_source_positions} tokens, and a text-to-text "
                "model cannot split it; pass --truncate-source"
            )
        else:
            pipeline = TranslationPipeline(
                generator.get_backend(), self.require_vocabularies(), models[0].inference_config
            )
            search = GeneratorSearch(generator, generator.get_batch_special_ids(sample))
            nbest_lists = generate_with_segmentation(pipeline, search, source, max_source_positions)
        if self.cfg.decoded_with:  # fairseq-generate reads these row by row, which is slow on a GPU
            printed_fields = {key: sample[key] for key in ("id", "net_input", "target") if key in sample}
            sample.update(utils.move_to_cpu(printed_fields))
        return nbest_lists

    def _get_raw_references(self, sample: Sample) -> list[str]:
        if not self.current_references or "id" not in sample:
            return []
        return [self.current_references[index] for index in sample["id"].tolist()]

    def _inference_with_bleu(
        self, generator: TranslationGenerator, sample: Sample, model: NotesTranslator
    ) -> BLEUScore:
        """Implements --eval-bleu: against the raw references if `prepare` stored them, and otherwise the target ids."""
        bpe_adapter = self.build_bpe_adapter(self.tokenizer, None)
        raw_references = self._get_raw_references(sample)
        post_process_symbol = None if raw_references else self.cfg.eval_bleu_remove_bpe

        def decode_tokens(tokens: Tensor, unk_string: str) -> str:
            pieces = self.tgt_dict.string(tokens[tokens != PAD], post_process_symbol, unk_string=unk_string)
            return bpe_adapter.decode(pieces)

        # The two <unk> strings differ, so that an unknown word in a translation never matches one in its reference.
        nbest_lists = self.inference_step(generator, [model], sample)
        translations = [decode_tokens(hypotheses[0]["tokens"], "<unk>") for hypotheses in nbest_lists]
        references = raw_references or [decode_tokens(tokens, "<<unk>>") for tokens in sample["target"]]
        if self.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", translations[0])
            logger.info("example reference: %s", references[0])
        directions = sample["net_input"].get("directions")
        bleu = self._build_bleu(directions[0][1]) if directions else self.scorer_context.bleu
        assert bleu is not None
        return bleu.corpus_score(translations, [references])
