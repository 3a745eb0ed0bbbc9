"""Compares searches that were merged while running with the same searches run separately."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from server_support import wait_until
from support import build_random_batch, build_random_translator, select_cpu_backend

from fairseq_plugin.backends.cpu.decoding import CpuRuntimeBeamDecoder
from fairseq_plugin.backends.search import run_beam_search
from fairseq_plugin.backends.search_pool import SearchPool
from fairseq_plugin.search.beam import BeamSearch
from fairseq_plugin.search.options import SearchOptions, SoftConstraints
from fairseq_plugin.utils.symbols import EOS, SpecialTokenIds

CONFIGS = [{}, {"relative_positions": 8, "relative_max_distance": 12}, {"rotary_positions": True}]


def build_backend(**config):
    with torch.no_grad():
        return select_cpu_backend(build_random_translator(**config), True)


def convert_to_lists(nbest_lists):
    return [
        [
            (score, tokens.tolist(), log_probs.tolist(), is_truncated)
            for score, tokens, log_probs, is_truncated, _ in row
        ]
        for row in nbest_lists
    ]


def create_search(*arguments):
    """Returns the BeamSearch that `run_beam_search(*arguments)` would run."""
    searches = []
    run_beam_search(*arguments, run_search=lambda search: searches.append(search) or [[] for _ in search.lengths])
    return searches[0]


@pytest.mark.parametrize("seed", range(12))
@torch.inference_mode()
def test_merged_search_is_bitwise_equal_to_separate_searches(seed):
    rng = random.Random(seed)
    backend = build_backend(**CONFIGS[seed % len(CONFIGS)])
    options = SearchOptions(
        beam=rng.choice([1, 3, 5]),
        max_len_a=rng.choice([0.1, 1]),
        max_len_b=8,
        min_len=rng.choice([1, 4]),
        lenpen=rng.choice([1, 0.6]),
        no_repeat_ngram_size=rng.choice([0, 1, 3]),
    )
    options = options.with_pruning(recombines=True) if seed % 2 else options
    special_ids = SpecialTokenIds(decoder_prefix=rng.choice([(EOS,), (EOS, 7, 9)]))
    merged, sequence_ids, expected = None, [], []
    for index in range(10):
        lengths = [rng.randrange(2, 30) for _ in range(rng.choice([1, 1, 2, 7]))]
        token_lists = [rng.sample(range(10, 40), rng.choice([0, 0, 1, 3])) for _ in lengths]
        constraints = [SoftConstraints(tokens, 2.0) for tokens in token_lists]
        arguments = backend, build_random_batch(lengths, seed=index), options, special_ids, constraints
        expected += create_search(*arguments).run()
        search = create_search(*arguments)
        sequence_ids += merged.merge(search) if merged else search.sequence_ids.tolist()
        merged = merged or search
        for _ in range(rng.choice([0, 1, 3, 6])):
            if (merged.max_lengths - merged.lengths)[merged.is_active].max() > 0 and not merged.run_step():
                assert convert_to_lists(merged.pop_hypotheses(sequence_ids)) == convert_to_lists(expected)
                merged, sequence_ids, expected = None, [], []
                break
    if merged:
        assert convert_to_lists(merged.run()) == convert_to_lists(expected)


def count_search_threads():
    return sum(thread.name == "search" for thread in threading.enumerate())


def test_pool_returns_each_callers_hypotheses_and_ends_its_threads(monkeypatch):
    backend, options, pool = build_backend(), SearchOptions(3, min_len=20, max_len_b=30), SearchPool(2)
    sources = [build_random_batch([3 + index] * (1 + index % 3), seed=index) for index in range(12)]
    expected = [convert_to_lists(run_beam_search(backend, source, options)) for source in sources]
    barrier, merge, merged_searches = threading.Barrier(6), BeamSearch.merge, []
    monkeypatch.setattr(BeamSearch, "merge", lambda *searches: merged_searches.append(searches) or merge(*searches))

    def run_search(search):
        barrier.wait(60)
        return pool.run_search("key", search)

    with ThreadPoolExecutor(6) as executor:
        results = executor.map(partial(run_beam_search, backend, options=options, run_search=run_search), sources)
        assert list(map(convert_to_lists, results)) == expected
    assert merged_searches
    wait_until(lambda: not count_search_threads())


def test_pool_raises_a_failure_in_the_caller_and_recovers(monkeypatch):
    arguments = build_backend(), build_random_batch([4, 6]), SearchOptions(2, max_len_b=5)
    run_search = partial(SearchPool(1).run_search, "key")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CpuRuntimeBeamDecoder, "step_topk", lambda *_: 1 / 0)
        run_beam_search(*arguments, run_search=run_search)
    expected = convert_to_lists(run_beam_search(*arguments))
    assert convert_to_lists(run_beam_search(*arguments, run_search=run_search)) == expected
