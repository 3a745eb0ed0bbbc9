"""Overlaps text processing with a GPU's searches: forked workers handle the text, and their parent runs the network.

Threads could not overlap the two. A search releases the GIL at every torch call, and would then wait for it each time.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.pipelines import processes
from fairseq_plugin.pipelines.translation.pipeline import SearchFunction, TranslationPipeline
from fairseq_plugin.search.beam import Hypothesis
from fairseq_plugin.search.options import SoftConstraints
from fairseq_plugin.utils.symbols import SpecialTokenIds


class _ParentSearch(NamedTuple):
    special_ids: SpecialTokenIds
    function: Callable[..., list[list[Hypothesis]]]

    def __call__(self, *arguments: object) -> list[list[Hypothesis]]:
        return self.function(*arguments)


def translate_with_text_workers[Result](
    translate_lines: Callable[[TranslationPipeline, SearchFunction, list[str], BatchOptions], list[Result]],
    pipeline: TranslationPipeline,
    search: SearchFunction,
    lines: list[str],
    batch_options: BatchOptions,
    hypothesis_count: int,
) -> list[Result]:
    """Returns `translate_lines(pipeline, search, lines, batch_options)`. Only the calling process uses the backend.

    `translate_lines` must read at most `hypothesis_count` hypotheses of a sentence, since no more are sent to it.
    """

    def search_best_hypotheses(
        sentences: Sequence[Sequence[int]], soft_constraints: Sequence[SoftConstraints] | None, options: BatchOptions
    ) -> list[list[Hypothesis]]:
        return [hypotheses[:hypothesis_count] for hypotheses in search(sentences, soft_constraints, options)]

    parent_calls = processes.ParentCalls()
    worker_search = _ParentSearch(search.special_ids, parent_calls.create_proxy(search_best_hypotheses))
    worker_pipeline = copy.copy(pipeline)
    worker_pipeline.compute_alignments = parent_calls.create_proxy(pipeline.compute_alignments)
    batch_fn = partial(translate_lines, worker_pipeline, worker_search)
    return processes.map_across_processes(batch_fn, lines, batch_options, parent_calls)
