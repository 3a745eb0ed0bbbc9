"""The generator of `notes_translation`. The language direction is an argument of each call."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
import torch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_plugin.backends.base import Backend
from fairseq_plugin.backends.batching import DEFAULT_BATCH_OPTIONS, BatchOptions
from fairseq_plugin.backends.eager.backend import EnsembleBackend
from fairseq_plugin.generation.generator import (
    FairseqHypothesis,
    NotesGenerator,
    Sample,
    build_sample,
    from_fairseq_hypothesis,
    strip_padding_and_eos,
    to_fairseq_nbest_lists,
)
from fairseq_plugin.models.config import ConfigSection
from fairseq_plugin.models.translator import NotesTranslator
from fairseq_plugin.nn.translator import Translator
from fairseq_plugin.pipelines.translation_search import TranslationSearch
from fairseq_plugin.search.beam import EMPTY_HYPOTHESIS, Hypothesis
from fairseq_plugin.search.options import SoftConstraints
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, SpecialTokenIds

logger = logging.getLogger(__name__)

UPSTREAM_BATCH_TOKENS = 4096

# Arguments that only the upstream generator takes: "prefix_tokens", "constraints", "bos_token", and the sample's "id".
# A tensor has one row for each sentence.
type UpstreamArguments = Mapping[str, Tensor | int]


class TranslationGenerator(NotesGenerator[NotesTranslator]):
    def __init__(
        self,
        models: Sequence[NotesTranslator],
        flags: ConfigSection,
        upstream_generator: SequenceGenerator,
        fast: bool = False,
    ) -> None:
        super().__init__(models, flags, upstream_generator)
        if fast:
            if not self.is_plain_beam_search:
                raise InputError(
                    "--fast supports only plain beam search; remove it to use --sampling, --constraints, "
                    "--print-alignment or another search of upstream fairseq"
                )
            self.options = self.options.with_pruning(recombines=getattr(flags, "nbest", 1) == 1)
        self.fast = fast
        self.get_backend()  # compiles before fairseq-generate starts its timer

    def get_backend(self) -> Backend[Translator]:
        if self.is_single_model:
            return self.models[0].get_backend(self.fast, compile=self.is_plain_beam_search)
        return EnsembleBackend([model.get_backend().network for model in self.models], self.language_model)

    def get_batch_special_ids(self, sample: Sample) -> SpecialTokenIds:
        """Returns the ids for the direction of `sample`. A batch that names none has the model's default direction."""
        model = self.models[0]
        directions = sample["net_input"].get("directions")  # in a validation batch, all rows have the same one
        return model.special_ids_by_direction[directions[0]] if directions else model.encoder.default_special_ids

    def generate(self, models: object, sample: Sample, **kwargs: Tensor | int | None) -> list[list[FairseqHypothesis]]:
        """Translates `sample` with the models given to the constructor, like fairseq's `SequenceGenerator.generate`."""
        upstream_arguments = {name: value for name, value in kwargs.items() if value is not None}
        if not self.is_plain_beam_search and "id" in sample:
            upstream_arguments["id"] = sample["id"]
        sentences = strip_padding_and_eos(sample["net_input"]["src_tokens"])
        nbest_lists = self.search(sentences, self.get_batch_special_ids(sample), upstream_arguments=upstream_arguments)
        for hypotheses in nbest_lists:
            if hypotheses and hypotheses[0].reached_max_length:
                logger.warning(
                    "a translation was truncated at the maximum length of %s tokens; increase --max-len-b",
                    len(hypotheses[0].tokens) - 1,
                )
        return to_fairseq_nbest_lists(nbest_lists)

    def search(
        self,
        sentences: Sequence[Sequence[int]],
        special_ids: SpecialTokenIds,
        soft_constraints: Sequence[SoftConstraints] | None = None,
        batch_options: BatchOptions = DEFAULT_BATCH_OPTIONS,
        upstream_arguments: UpstreamArguments | None = None,
    ) -> list[list[Hypothesis]]:
        """Returns the hypotheses of each sentence (token ids without </s>) in the direction of `special_ids`.

        Any `upstream_arguments` select the upstream generator, which ignores `soft_constraints`.
        """
        if self.is_plain_beam_search and not upstream_arguments:
            search = TranslationSearch(self.get_backend(), special_ids, self.options)
            return search(sentences, soft_constraints, batch_options)
        return self._search_upstream(sentences, special_ids, batch_options, upstream_arguments or {})

    def _search_upstream(
        self,
        sentences: Sequence[Sequence[int]],
        special_ids: SpecialTokenIds,
        batch_options: BatchOptions,
        upstream_arguments: UpstreamArguments,
    ) -> list[list[Hypothesis]]:
        views = [model.create_direction_view(special_ids) for model in self.models]
        ensemble_class = type(self.upstream_generator.model)
        generator = self.copy_upstream_generator(model=ensemble_class(views))
        device = self.get_device()
        nbest_lists = [[EMPTY_HYPOTHESIS] for _ in sentences]
        # fairseq derives the maximum length from the padded source length, so each batch has only one length.
        for length in sorted(set(map(len, sentences)) - {0}):
            same_length_rows = [row for row, token_ids in enumerate(sentences) if len(token_ids) == length]
            batch_size = batch_options.batch_size or max(UPSTREAM_BATCH_TOKENS // length, 1)
            (max_length,) = self.options.compute_max_lengths(np.array([length + 1]), generator.max_len)
            for rows in map(list, batched(same_length_rows, batch_size, strict=False)):
                sample = build_sample(torch.tensor([[*sentences[row], EOS] for row in rows], device=device))
                batch_arguments = {
                    name: value[rows].to(device) if isinstance(value, Tensor) else value
                    for name, value in upstream_arguments.items()
                }
                if "id" in batch_arguments:
                    sample["id"] = batch_arguments.pop("id")
                for row, hypotheses in zip(rows, generator.generate(views, sample, **batch_arguments), strict=True):
                    nbest_lists[row] = [from_fairseq_hypothesis(hypothesis, max_length) for hypothesis in hypotheses]
        return nbest_lists


@dataclass(frozen=True)
class GeneratorSearch:
    """A TranslationGenerator bound to one direction, as the `search` argument of `TranslationPipeline.translate`."""

    generator: TranslationGenerator
    special_ids: SpecialTokenIds
    upstream_arguments: UpstreamArguments = field(default_factory=dict)

    def __call__(
        self,
        sentences: Sequence[Sequence[int]],
        soft_constraints: Sequence[SoftConstraints] | None = None,
        batch_options: BatchOptions = DEFAULT_BATCH_OPTIONS,
    ) -> list[list[Hypothesis]]:
        return self.generator.search(
            sentences, self.special_ids, soft_constraints, batch_options, self.upstream_arguments
        )
