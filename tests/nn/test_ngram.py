"""Compares the n-gram model with the textbook formulas, implemented with dictionaries."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from fairseq_plugin.nn.baselines.ngram import NgramModel
from fairseq_plugin.utils.symbols import BOS, EOS, PAD

VOCABULARY_SIZE = 60
PREDICTABLE_TOKEN_COUNT = VOCABULARY_SIZE - 2  # without BOS and PAD
FALLBACK_DISCOUNTS = [0, 0.5, 1, 1.5]


def generate_sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [[*(4 + rng.zipf(1.5, rng.integers(1, 9)) % (VOCABULARY_SIZE - 4)).tolist(), EOS] for _ in range(count)]


def count_ngrams(sentences, order, smoothing):
    raw_counts = Counter()
    for sentence in sentences:
        tokens = ("<s>", *sentence)
        for length in range(1, order + 1):
            raw_counts.update(tokens[end - length : end] for end in range(max(length, 2), len(tokens) + 1))
    if smoothing != "kneser-ney":
        return raw_counts
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts)
    return {
        ngram: count if len(ngram) == order or ngram[0] == "<s>" else continuation_counts[ngram]
        for ngram, count in raw_counts.items()
    }


def estimate_discounts(counts, length):
    n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
    if not all(n[count] for count in (1, 2, 3)):
        return FALLBACK_DISCOUNTS
    y = n[1] / (n[1] + 2 * n[2])
    discounts = [0, 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
    return discounts if all(0 < discounts[count] < count for count in (1, 2, 3)) else FALLBACK_DISCOUNTS


def build_reference_model(sentences, order, smoothing):
    """Returns a function (prefix, token) -> probability."""
    counts = count_ngrams(sentences, order, smoothing)
    discounts_by_length = {length: estimate_discounts(counts, length) for length in range(1, order + 1)}

    def compute_probability(history, token):
        next_token_counts = {ngram[-1]: count for ngram, count in counts.items() if ngram[:-1] == history}
        token_count = next_token_counts.get(token, 0)
        total = sum(next_token_counts.values())
        if smoothing == "add-one":
            return (token_count + 1) / (total + PREDICTABLE_TOKEN_COUNT)
        backoff_prob = compute_probability(history[1:], token) if history else 1 / PREDICTABLE_TOKEN_COUNT
        if not total:
            return backoff_prob
        discounts = discounts_by_length[len(history) + 1] if smoothing == "kneser-ney" else [0] * 4
        total_discount = sum(discounts[min(count, 3)] for count in next_token_counts.values())
        return (token_count - discounts[min(token_count, 3)] + total_discount * backoff_prob) / total

    return lambda prefix, token: compute_probability(("<s>", *prefix)[max(len(prefix) + 2 - order, 0) :], token)


@pytest.mark.parametrize("smoothing", ["none", "add-one", "kneser-ney"])
@pytest.mark.parametrize("order", [1, 2, 4])
def test_ngram_probabilities_match_formula_and_sum_to_one(order, smoothing):
    sentences = generate_sentences(400, seed=0)
    model = NgramModel({"order": order, "smoothing": smoothing}, VOCABULARY_SIZE)
    model.decoder.fit(np.concatenate(sentences), [BOS, PAD])
    compute_probability = build_reference_model(sentences, order, smoothing)
    for sentence in [*generate_sentences(12, seed=1), sentences[0]]:
        probs = [compute_probability(sentence[:index], token) for index, token in enumerate(sentence)]
        expected = [math.log(max(prob, 1e-30)) for prob in probs]
        tokens = torch.tensor([[EOS, *sentence[:-1]]])
        target = torch.tensor([sentence])
        assert model.compute_target_log_probs(tokens, target)[0].tolist() == pytest.approx(expected, abs=1e-5)
        log_probs = model.decoder.output(model.decoder.decode(tokens)[0])
        assert log_probs.gather(1, target.t()).flatten().tolist() == pytest.approx(expected, abs=1e-5)
        assert log_probs.exp().sum(1).tolist() == pytest.approx([1] * len(sentence), abs=1e-5)
