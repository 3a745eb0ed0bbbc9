"""The generator of the encoder-only tasks, which predict in one forward pass and need no search."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fairseq_plugin.generation.generator import FairseqHypothesis, Sample, to_fairseq_hypothesis
from fairseq_plugin.generation.scorers import ScorerContext
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.utils.symbols import EOS

# One hypothesis for each row and, if the scorer needs them, one entry of ScorerContext.entries for each row.
type BatchPrediction = tuple[list[Hypothesis], list[Any]]


@dataclass
class EncoderGenerator:
    predict_batch: Callable[[NotesModel, Sample], BatchPrediction]
    scorer_context: ScorerContext
    eos = EOS  # fairseq-generate strips this token from the output

    def generate(self, models: Sequence[NotesModel], sample: Sample, **unused: object) -> list[list[FairseqHypothesis]]:
        hypotheses, scorer_entries = self.predict_batch(models[0], sample)
        self.scorer_context.entries = deque(scorer_entries)
        return [[to_fairseq_hypothesis(hypothesis)] for hypothesis in hypotheses]
