"""Translates token ids: adds the special tokens, batches the sentences, and runs beam search."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fairseq_plugin.backends.batching import DEFAULT_BATCH_OPTIONS, BatchOptions, map_batches
from fairseq_plugin.backends.search import run_beam_search
from fairseq_plugin.search.beam import EMPTY_HYPOTHESIS, BeamSearch, Hypothesis
from fairseq_plugin.search.options import SearchOptions, SoftConstraints
from fairseq_plugin.utils.arrays import Array
from fairseq_plugin.utils.symbols import SpecialTokenIds

if TYPE_CHECKING:
    from fairseq_plugin.backends.base import Backend
    from fairseq_plugin.backends.search_pool import SearchPool
    from fairseq_plugin.nn.translator import Translator


@dataclass
class TranslationSearch:
    backend: Backend[Translator]
    special_ids: SpecialTokenIds
    options: SearchOptions
    pool: SearchPool | None = None  # requires `supports_continuous_batching(backend)`

    def __call__(
        self,
        sentences: Sequence[Sequence[int]],
        soft_constraints: Sequence[SoftConstraints] | None = None,
        batch_options: BatchOptions = DEFAULT_BATCH_OPTIONS,
    ) -> list[list[Hypothesis]]:
        """Returns the hypotheses of each of `sentences`, which have no </s>. An empty one gets EMPTY_HYPOTHESIS."""
        indices = [index for index, ids in enumerate(sentences) if ids]
        sources = [self.special_ids.add_special_tokens(sentences[index]) for index in indices]
        constraints = None if soft_constraints is None else [soft_constraints[index] for index in indices]
        results = map_batches(self._search_batch, sources, self.backend, batch_options, self.options.beam, constraints)
        hypotheses_by_index = dict(zip(indices, results, strict=True))
        return [hypotheses_by_index.get(index, [EMPTY_HYPOTHESIS]) for index in range(len(sentences))]

    def _get_pool_key(self) -> Hashable:
        return id(self.backend), repr(self.special_ids), self.options

    def _search_batch(self, source: Array, soft_constraints: Sequence[SoftConstraints] = ()) -> list[list[Hypothesis]]:
        run_search = BeamSearch.run if self.pool is None else partial(self.pool.run_search, self._get_pool_key())
        with self.backend.search_lock:
            return run_beam_search(self.backend, source, self.options, self.special_ids, soft_constraints, run_search)
