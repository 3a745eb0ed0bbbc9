"""Runs the translation pipeline for fairseq's commands, and converts its results to the form that they print."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from fairseq.token_generation_constraints import pack_constraints
from torch import Tensor

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.generation.generator import FairseqHypothesis, strip_padding_and_eos, to_fairseq_nbest_lists
from fairseq_plugin.generation.interactive import InteractiveResult
from fairseq_plugin.generation.translation import GeneratorSearch
from fairseq_plugin.models.config import ConfigSection
from fairseq_plugin.pipelines.translation.pipeline import Translation, TranslationPipeline
from fairseq_plugin.pipelines.translation.preprocessing.glossary import Glossary
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.search.concatenation import concatenate_hypotheses
from fairseq_plugin.utils.symbols import EOS


def _to_interactive_result(translation: Translation) -> InteractiveResult:
    """Concatenates the sources, and the hypotheses of equal rank, of a line's sentences."""
    sources = [attempt.ids for attempt in translation.attempts]
    source_lengths = list(map(len, sources))
    nbest = []
    for rank, text in enumerate(translation.texts):
        hypotheses = [attempt.hypotheses[rank] for attempt in translation.attempts]
        nbest.append((text, concatenate_hypotheses(hypotheses, source_lengths)))
    return InteractiveResult([token_id for source in sources for token_id in source], nbest)


@dataclass(frozen=True)
class TranslationInteractiveHandler:
    """An InteractiveHandler that translates lines in one `direction`."""

    pipeline: TranslationPipeline
    search: GeneratorSearch
    flags: ConfigSection
    direction: list[str]
    as_is: bool
    glossary: Glossary | None

    def __call__(self, lines: list[str], batch_options: BatchOptions) -> list[InteractiveResult]:
        translate = partial(
            self.pipeline.translate,
            batch_options=batch_options,
            direction=self.direction,
            glossary=self.glossary,
            nbest=self.flags.nbest,
        )
        if not self.flags.constraints:
            return list(map(_to_interactive_result, translate(lines, self.search, as_is=self.as_is)))

        # Each field after a tab is a phrase that the translation must contain, so the line cannot be segmented.
        sources = [line.partition("\t")[0] for line in lines]
        encode_phrases = self.pipeline.target_vocabulary.encode
        constraints = [list(filter(None, encode_phrases(line.split("\t")[1:]))) for line in lines]
        source_ids = self.pipeline.vocabularies.source.encode(sources)
        nonblank_constraints = [phrases for phrases, ids in zip(constraints, source_ids, strict=True) if ids]
        packed_constraints = pack_constraints([list(map(torch.tensor, phrases)) for phrases in nonblank_constraints])
        search = replace(self.search, upstream_arguments={"constraints": packed_constraints})
        return [
            _to_interactive_result(translation)._replace(constraints=phrases)
            for translation, phrases in zip(translate(sources, search, as_is=True), constraints, strict=True)
        ]


def generate_with_segmentation(
    pipeline: TranslationPipeline, search: GeneratorSearch, source: Tensor, max_source_positions: int
) -> list[list[FairseqHypothesis]]:
    """Translates a fairseq-generate batch `source` [B, S]. `pipeline` segments rows over `max_source_positions`."""
    sentences = strip_padding_and_eos(source)
    nbest_lists = search([token_ids if len(token_ids) < max_source_positions else [] for token_ids in sentences])
    for row, token_ids in enumerate(sentences):
        if len(token_ids) >= max_source_positions:
            (translation,) = pipeline.translate([pipeline.vocabularies.source.decode(token_ids)], search)
            ((text, hypothesis),) = _to_interactive_result(translation).nbest
            tokens = np.array([*pipeline.target_vocabulary.encode([text])[0], EOS])
            cumulative_log_probs = np.full(len(tokens), hypothesis.score, np.float32).cumsum()
            nbest_lists[row] = [Hypothesis(hypothesis.score, tokens, cumulative_log_probs, reached_max_length=False)]
    return to_fairseq_nbest_lists(nbest_lists)
