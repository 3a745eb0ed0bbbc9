"""Sliding windows for text that exceeds the model's maximum sequence length."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import (
    SMALL_ENCODER_FLAGS,
    parse_output_lines,
    parse_validation_metric,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin.pipelines.sliding_window import SlidingWindowSplitter
from fairseq_plugin.utils.symbols import BOS, EOS


@pytest.mark.parametrize("max_length", [8, 13, 512])
def test_text_windows_fit_overlap_and_retain_each_token_once(max_length):
    for length in [*range(1, 60), *range(500, 1300, 7), 100_000]:
        ids = [BOS, *range(10, 10 + length), EOS]
        windows = SlidingWindowSplitter(max_length, 1, 1, 1)(ids)
        assert [token_id for window in windows for token_id in window.ids[window.retained_slice]] == ids
        assert all(
            len(window.ids) <= max_length and (window.ids[0], window.ids[-1]) == (BOS, EOS) for window in windows
        )
        assert sum(len(window.ids) - 2 for window in windows) <= 1.7 * length
        assert all(window.ids[-2] >= next_window.ids[1] for window, next_window in pairwise(windows))


def test_pair_windows_cover_both_texts_and_repeat_short_one():
    splitter = SlidingWindowSplitter(max_length=24, prefix_length=1, separator_length=2, suffix_length=1)
    for first_length in range(0, 70, 3):
        for second_length in range(0, 70, 2):
            first_ids = list(range(100, 100 + first_length))
            second_ids = list(range(200, 200 + second_length))
            windows = [window.ids for window in splitter([BOS, *first_ids, EOS, EOS, *second_ids, EOS])]
            assert {token_id for window in windows for token_id in window} == {BOS, EOS, *first_ids, *second_ids}
            assert all(len(window) <= 24 and window.count(EOS) == 3 for window in windows)
            if min(first_length, second_length) <= 10:
                assert all(set(min(first_ids, second_ids, key=len)) <= set(window) for window in windows)


@torch.no_grad()
def test_embed_long_line_averages_retained_tokens(masked_lm):
    model = fairseq_plugin.load(masked_lm, "cpu")
    line = " ".join(random.Random(0).choices(["I", "like", "the", "cat"], k=800))
    ids = torch.tensor(model.pipeline.encode_text(line)[1:-1])
    assert len(ids) == 800
    # Two windows of 458 tokens overlap by 116, of which each retains the nearer 58.
    first_states, second_states = (
        model.network.extract_features(torch.tensor([[BOS, *window_ids, EOS]])).hidden_states[:460]
        for window_ids in (ids[:458], ids[342:])
    )
    hidden_states = torch.cat([first_states[:401], second_states[59:]]).numpy()
    np.testing.assert_allclose(model.embed(line), hidden_states.mean(0), atol=1e-5)
    np.testing.assert_allclose(model.embed(line, words=True), hidden_states[1:-1], atol=1e-5)


def test_classifier_trains_and_predicts_on_long_inputs(tmp_path):
    rng = random.Random(0)

    def generate_review(label):
        return " ".join(["film"] * 20 + rng.choices(["the", label], k=rng.randint(10, 50)))

    labels = ["good", "bad"] * 60
    texts = list(map(generate_review, labels))
    (tmp_path / "a").write_text("".join(f"{text}\t{label}\n" for text, label in zip(texts, labels, strict=True)))
    prepare_flags = "--text-columns 1 --label-column 2 --tokenizer words"
    checkpoint = tmp_path / "checkpoint_last.pt"
    run_cli_ok(f"prepare classification --train {tmp_path}/a --valid {tmp_path}/a {prepare_flags} --dest {tmp_path}/d")
    flags = (
        f"--task notes_classification --arch notes_bert_small {SMALL_ENCODER_FLAGS} --max-positions 16 --max-epoch 4"
    )
    assert parse_validation_metric(run_training(tmp_path / "d", tmp_path, flags), "accuracy")[-1] == 100
    assert fairseq_plugin.load(checkpoint).classify(texts) == labels
    output = run_fairseq("generate", f"{tmp_path}/d --task notes_classification --path {checkpoint} --gen-subset valid")
    assert parse_output_lines(output, "D") == labels
