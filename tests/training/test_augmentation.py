"""BPE-dropout (--subword-dropout), and training on reversed pairs (--both-ways-epochs)."""

import pytest
import torch
from support import TRANSLATION_FLAGS, build_random_batch, parse_validation_metric, read_pairs, run_cli_ok, run_training

from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.data.data_directory import read_vocabularies
from fairseq_plugin.datasets.augmentation import apply_bpe_dropout, build_bpe_split_table, swap_source_and_target
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import EOS, PAD


def strip_padding(tokens):
    return [row[row != PAD].tolist() for row in tokens]


def test_bpe_dropout_preserves_text_and_respects_max_length(translation_data, corpus):
    vocabulary = read_vocabularies(translation_data).source
    lines = [source for source, _ in read_pairs(corpus / "train.tsv")]
    tokens = pad_batch([[*token_ids, EOS] for token_ids in vocabulary.encode(lines)])
    split_table = build_bpe_split_table(vocabulary)
    torch.manual_seed(0)
    rows = strip_padding(apply_bpe_dropout(tokens, split_table, max_length=1024, dropout_p=0.2))
    assert list(map(vocabulary.decode, rows)) == lines
    assert all(row[-1] == EOS for row in rows)
    added_count = sum(map(len, rows)) - (tokens != PAD).sum()
    splittable_count = (split_table[tokens][..., 1] != PAD).sum()
    assert 0.34 < added_count / splittable_count < 0.45  # two rounds at 0.2
    max_length = tokens.shape[1]
    assert apply_bpe_dropout(tokens, split_table, max_length, dropout_p=0.9).shape[1] <= max_length


def test_swap_reverses_about_half_of_pairs():
    torch.manual_seed(0)
    source = build_random_batch([3, 5] * 100, left_pad=True)
    target = build_random_batch([7, 4] * 100, seed=1)
    original_pairs = zip(strip_padding(source), strip_padding(target), strict=True)
    augmented_pairs = zip(*map(strip_padding, swap_source_and_target(source, target)), strict=True)
    unchanged_count = 0
    for original_pair, augmented_pair in zip(original_pairs, augmented_pairs, strict=True):
        assert augmented_pair in (original_pair, original_pair[::-1])
        unchanged_count += augmented_pair == original_pair
    assert 70 < unchanged_count < 130


def test_augmented_run_learns_and_resume_restores_its_flags(data_120_pairs, assert_resume_is_bit_exact):
    output = assert_resume_is_bit_exact(
        data_120_pairs,
        f"{TRANSLATION_FLAGS} --max-tokens 200 --max-update 24 --save-interval-updates 5",
        "checkpoint_1_5.pt",
        initial_flags="--subword-dropout 0.1 --both-ways-epochs 1",
    )
    losses = parse_validation_metric(output, "loss")
    assert "epoch 002" in output
    assert losses[-1] < losses[0] - 1


def test_subword_dropout_rejects_word_vocabulary(corpus, tmp_path):
    run_cli_ok(f"prepare translation -s fr -t en --train {corpus}/valid.tsv --tokenizer words --dest {tmp_path}/data")
    with pytest.raises(InputError, match="--subword-dropout 0.1 requires a BPE vocabulary"):
        run_training(tmp_path / "data", tmp_path, f"{TRANSLATION_FLAGS} --subword-dropout 0.1 --max-update 1")
