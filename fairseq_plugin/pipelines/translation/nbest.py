"""Builds the results of `translate --json`: each translation with its score, alternatives and word alignment."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.pipelines.translation.attempt import TranslationAttempt
from fairseq_plugin.pipelines.translation.pipeline import (
    PostprocessedSentence,
    Translation,
    TranslationPipeline,
    render_line_parts,
)
from fairseq_plugin.pipelines.translation.word_alignment import align_words
from fairseq_plugin.utils.symbols import SpecialTokenIds

SCORE_DECIMALS = 4


class NBestCandidate(NamedTuple):
    """One translation for each of some consecutive sentences of a line."""

    sentences: tuple[PostprocessedSentence, ...] = ()
    log_prob: float = 0.0
    token_count: int = 0

    @property
    def score(self) -> float:
        return self.log_prob / max(self.token_count, 1)

    def concatenate_with(self, other: NBestCandidate) -> NBestCandidate:
        return NBestCandidate(
            self.sentences + other.sentences, self.log_prob + other.log_prob, self.token_count + other.token_count
        )


def build_detailed_results(
    pipeline: TranslationPipeline,
    special_ids: SpecialTokenIds,
    lines: Sequence[str],
    translations: Sequence[Translation],
    nbest: int,
    batch_options: BatchOptions,
) -> list[dict[str, Any]]:
    """Returns a dict for each of `lines`, with its `translation`, `score`, `alternatives` and word `alignment`.

    `translations` is the result of `pipeline.translate(lines)`. A line has at most `nbest - 1` alternatives.
    """
    id_pairs = [
        (attempt.ids, attempt.hypotheses[0].tokens[:-1].tolist())
        for translation in translations
        for attempt in translation.attempts
    ]
    token_alignments = iter(pipeline.compute_alignments(special_ids, id_pairs, batch_options, use_upper_layers=True))
    results = []
    for line, translation in zip(lines, translations, strict=True):
        best, *alternatives = (
            {
                "translation": "".join(render_line_parts(translation.line_parts, candidate.sentences)),
                "score": round(candidate.score, SCORE_DECIMALS),
            }
            for candidate in _select_line_candidates(pipeline, translation, nbest)
        )
        alignment = [
            {
                "source": line[slice(*source_span)],
                "target": translation.texts[0][slice(*target_span)],
                "source_span": list(source_span),
                "target_span": list(target_span),
            }
            for source_span, target_span in align_words(pipeline, line, translation, token_alignments)
        ]
        results.append({**best, "alternatives": alternatives, "alignment": alignment})
    return results


def _select_line_candidates(
    pipeline: TranslationPipeline, translation: Translation, nbest: int
) -> list[NBestCandidate]:
    """Returns the candidate that `translate` outputs, followed by up to `nbest - 1` others in descending score."""
    candidates = [NBestCandidate()]
    for attempt, sentences in zip(translation.attempts, translation.sentences, strict=True):
        extensions = _select_sentence_candidates(pipeline, attempt, sentences)
        first, *others = (prefix.concatenate_with(extension) for prefix in candidates for extension in extensions)
        candidates = [first, *heapq.nlargest(nbest - 1, others, key=lambda candidate: candidate.score)]
    return candidates


def _select_sentence_candidates(
    pipeline: TranslationPipeline, attempt: TranslationAttempt, sentences: list[PostprocessedSentence]
) -> list[NBestCandidate]:
    """Drops hypotheses that repeat a text with another tokenization, or that have more violations than the best one."""
    violation_counts = [pipeline.count_violations(attempt, hypothesis) for hypothesis in attempt.hypotheses]
    candidates_by_text: dict[str, NBestCandidate] = {}
    for sentence, hypothesis, violation_count in zip(sentences, attempt.hypotheses, violation_counts, strict=False):
        if violation_count <= violation_counts[0] and sentence.text not in candidates_by_text:
            log_prob = float(hypothesis.cumulative_log_probs[-1])
            candidates_by_text[sentence.text] = NBestCandidate((sentence,), log_prob, len(hypothesis.tokens))
    return list(candidates_by_text.values())
