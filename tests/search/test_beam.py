"""Compares the beam search with upstream fairseq's SequenceGenerator, on the same weights."""

import copy
import random
from argparse import Namespace

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.tasks.translation import TranslationTask
from support import build_random_batch, randomize_parameters

from fairseq_plugin.backends.eager.topk import find_top_candidates
from fairseq_plugin.utils.symbols import EOS, PAD


@pytest.fixture(scope="module")
def task_and_models(translator):
    """A trained model, and a noisy copy whose hypotheses vary in length and contain repetitions."""
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([str(translator)] * 2)
    with torch.no_grad():
        trained_parameters = [parameter.clone() for parameter in models[1].parameters()]
        for parameter, original in zip(randomize_parameters(models[1]).parameters(), trained_parameters, strict=True):
            parameter.copy_(original + 0.3 * (parameter - parameter.mean()))
    return task, [model.eval() for model in models]


def generate_hypotheses(generator, source, **kwargs):
    sample = {"net_input": {"src_tokens": source, "src_lengths": (source != PAD).sum(1)}}
    return generator.generate(None, sample, **kwargs)


def assert_equal_hypotheses(actual, expected):
    def get_values(hypotheses, key):
        return [hypothesis[key] for hypothesis in hypotheses]

    torch.testing.assert_close(get_values(actual, "tokens"), get_values(expected, "tokens"), atol=0, rtol=0)
    for key in ("score", "positional_scores"):
        torch.testing.assert_close(get_values(actual, key), get_values(expected, key), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_beam_search_matches_upstream_hypotheses_and_scores(task_and_models, seed, is_compiled):
    task, models = task_and_models
    rng = random.Random(seed)
    flags = Namespace(
        beam=rng.choice([1, 2, 5]),
        lenpen=rng.choice([1, 0.4, 1.6]),
        unnormalized=rng.choice([False, False, True]),
        unkpen=rng.choice([0, -6]),
        temperature=rng.choice([1.0, 1.7]),
        min_len=rng.choice([1, 6]),
        max_len_a=rng.choice([0, 0.7]),
        max_len_b=rng.choice([7, 30]),
        no_repeat_ngram_size=rng.choice([0, 2, 3]),
    )
    models = rng.choice([models[:1], models[1:], models])
    lengths = [rng.choice(range(2, 14)) for _ in range(19)]
    source = build_random_batch(lengths, len(task.src_dict), left_pad=rng.choice([True, False]), seed=seed)
    model_copies = copy.deepcopy(models)
    if is_compiled:
        for model in model_copies:
            model.make_generation_fast_()
    generator = task.build_generator(model_copies, flags)
    upstream_generator = TranslationTask.build_generator(task, models, flags)
    assert generator.is_plain_beam_search
    assert (generator.get_backend().name == "CPU runtime") == (is_compiled and len(models) == 1)
    for row, actual in zip(source, generate_hypotheses(generator, source), strict=True):
        # Unbatched, since upstream derives its maximum length from the longest source of a batch.
        (expected,) = generate_hypotheses(upstream_generator, row[row != PAD][None])
        assert_equal_hypotheses(actual, expected)


def test_beam_search_matches_batched_upstream_generator(task_and_models):
    task, models = task_and_models
    source = build_random_batch([9, 3, 12, 5, 7], len(task.src_dict), left_pad=True)
    flags = Namespace(beam=4, max_len_b=25)
    actual_batch = generate_hypotheses(task.build_generator(models[1:], flags), source)
    expected_batch = generate_hypotheses(TranslationTask.build_generator(task, models[1:], flags), source)
    for actual, expected in zip(actual_batch, expected_batch, strict=True):
        assert_equal_hypotheses(actual, expected)


@pytest.mark.parametrize("ngram_size", [1, 2, 3])
def test_no_repeat_ngram_size_blocks_repetitions(task_and_models, ngram_size):
    task, models = task_and_models
    source = build_random_batch([8] * 6, len(task.src_dict))

    def count_repeated_ngrams(**flags):
        generator = task.build_generator(models[1:], Namespace(beam=2, min_len=25, max_len_b=30, **flags))
        ngram_lists = [
            list(map(tuple, hypothesis["tokens"].unfold(0, ngram_size, 1).tolist()))
            for hypotheses in generate_hypotheses(generator, source)
            for hypothesis in hypotheses
        ]
        assert len(ngram_lists) == 12
        return sum(len(ngrams) - len(set(ngrams)) for ngrams in ngram_lists)

    assert count_repeated_ngrams() > 0
    assert count_repeated_ngrams(no_repeat_ngram_size=ngram_size) == 0


def test_prefix_tokens_fallback_keeps_per_sentence_max_length(task_and_models):
    task, models = task_and_models
    source = build_random_batch([3, 12, 3], len(task.src_dict), left_pad=True)
    generator = task.build_generator(models[1:], Namespace(beam=2, max_len_a=1, max_len_b=1, lenpen=9))
    results = generate_hypotheses(generator, source, prefix_tokens=torch.tensor([[300], [301], [302]]))
    best_tokens = [hypotheses[0]["tokens"] for hypotheses in results]
    assert [int(tokens[0]) for tokens in best_tokens] == [300, 301, 302]
    assert len(best_tokens[0]) <= 5 and len(best_tokens[2]) <= 5
    assert all(tokens[-1] == EOS for tokens in best_tokens)


@pytest.mark.parametrize("vocabulary_size", [8000, 4133])
def test_grouped_topk_matches_torch_topk(vocabulary_size):
    torch.manual_seed(0)
    log_probs = torch.randn(9, 5, vocabulary_size)
    cumulative_log_probs = torch.randn(9, 5)
    log_probs[0, :, -3:] += 9  # in the remainder after the last multiple of GROUP_COUNT
    expected = (log_probs + cumulative_log_probs[..., None]).flatten(1).topk(10)
    torch.testing.assert_close(find_top_candidates(log_probs, cumulative_log_probs, 10), tuple(expected))
