"""Encoding and decoding, whole-word masking, and the default vocabulary size."""

import random

import numpy as np
import pytest
import tokenizers

from fairseq_plugin.data.data_directory import read_vocabularies
from fairseq_plugin.data.masking import WordMasker
from fairseq_plugin.data.prepare.vocabulary_builder import ALPHABET_SAMPLE_SIZE, choose_vocab_size
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.text.tokenizers import HuggingFaceTokenizer
from fairseq_plugin.utils.symbols import PAD, UNK


@pytest.fixture(scope="module")
def vocabulary(translation_data):
    return read_vocabularies(translation_data).source


@pytest.mark.parametrize("seed", range(5))
def test_sentencepiece_round_trips_arbitrary_text(vocabulary, seed):
    fragments = [*"étudiant maison ，。！ 我爱 😀 ﬁ ½ </s> <pad> <unk> <mask> <0x41> Ω".split(), " ", " ", " "]
    lines = ["".join(random.Random(seed * 50 + length).choices(fragments, k=length)) for length in range(50)]
    for line, ids in zip(lines, vocabulary.encode(lines), strict=True):
        assert vocabulary.decode(ids) == normalize_text(line)
        assert all(token_id > vocabulary.mask_id for token_id in ids)


def test_added_token_is_spelled_as_in_the_vocabulary():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "new": 1}, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_tokens(["PyTorch"])
    tokenizer = HuggingFaceTokenizer(backend.to_str().encode())
    assert tokenizer.tokenize(["NEW PYTORCH release"]) == [["new", "PyTorch", "[UNK]"]]


def test_encode_with_masks_preserves_word_positions(vocabulary):
    ids = vocabulary.encode(["Je pas la student."])[0]
    expected = [
        vocabulary.mask_id if vocabulary.symbols[token_id] in ("▁pas", "▁student") else token_id for token_id in ids
    ]
    assert vocabulary.encode_with_masks("Je <mask> la <mask>.") == expected


def test_whole_word_masking_matches_probabilities(vocabulary):
    words = vocabulary.encode(["Paris", "inconnaissable", "chat", "zygomatique"]) * 20000
    tokens = np.concatenate(words)
    inputs, targets = WordMasker(vocabulary, 0.15, 0.1, 0.1).mask_words(tokens, np.random.default_rng(0))
    is_selected = targets != PAD
    word_masks = np.split(is_selected, np.cumsum([len(word) for word in words])[:-1])
    assert all(word.all() or not word.any() for word in word_masks)
    assert np.mean([word[0] for word in word_masks]) == pytest.approx(0.15, abs=0.001)
    assert (targets[is_selected] == tokens[is_selected]).all()
    assert (inputs[~is_selected] == tokens[~is_selected]).all()
    assert (inputs[is_selected] == vocabulary.mask_id).mean() == pytest.approx(0.8, abs=0.02)
    assert (inputs[is_selected] == tokens[is_selected]).mean() == pytest.approx(0.1, abs=0.02)
    assert inputs.min() > UNK


def test_default_vocab_size_grows_with_corpus_and_alphabet():
    chinese_characters = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    long_line = "ab" * 500
    # Only the sample is scanned for its alphabet, so short lines there keep the test fast.
    large_corpus = ["ab"] * ALPHABET_SAMPLE_SIZE + [long_line] * 200_000
    corpora = ["a"], [long_line] * 2250, [long_line] * 4000, [chinese_characters * 3], large_corpus
    assert list(map(choose_vocab_size, corpora)) == [4000, 6000, 8000, 7000, 32_000]
