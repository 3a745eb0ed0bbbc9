"""The task methods of a loaded model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_pairs, run_cli_ok

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.utils.symbols import BOS, EOS


@pytest.fixture(scope="module")
def model(translator):
    return fairseq_plugin.load(translator)


def test_translate_is_batch_invariant_and_fast_is_close(model, corpus):
    sources = [french for french, _ in read_pairs(corpus / "test.tsv")]
    exact = model.translate(sources)
    assert model.translate(sources, batch_size=1) == model.translate(iter(sources), batch_size=7) == exact
    assert sum(map(str.__eq__, model.translate(sources, fast=True), exact, strict=True)) >= len(exact) - 2


def test_translate_splits_paragraphs_and_preserves_blank_lines(model):
    sentences = ["Il aime le chat.", "Elle est contente.", "Nous cherchons la maison."] * 100
    assert model.translate(["", " ".join(sentences), " \t"]) == ["", " ".join(model.translate(sentences)), ""]
    assert model.translate([]) == []


def test_translate_copies_out_of_vocabulary_characters(model):
    lines = ["Il </s> aime le <pad> chat. 😀", "中国", "<b> Elle est contente."]
    assert model.translate(lines) == ["He </s> likes the <pad> cat. 😀", "中国", "<b> She is happy."]


def test_translate_warns_at_max_length(translator):
    model = fairseq_plugin.load(translator, "cpu")
    output = model.network.decoder.output
    output.bias = torch.nn.Parameter(torch.zeros(len(output.weight)).index_fill(0, torch.tensor(EOS), -99), False)
    with pytest.warns(UserWarning, match="'Il aime le chat.' was truncated at the maximum output length"):
        model.translate("Il aime le chat.")


def test_progress_bar_counts_every_line(model, capsys):
    model.translate(["Il aime le chat."] * 9, batch_size=2, progress=True)
    assert "9/9" in capsys.readouterr().err


def test_embed_returns_mean_or_per_word_hidden_states(masked_lm):
    model = fairseq_plugin.load(masked_lm, "cpu")
    lines = ["I am a zygomatic student.", "You like a cat"]
    tokens = torch.tensor([[BOS, *model.vocabularies.source.encode(lines)[1], EOS]])
    hidden_states = model.network.encoder.encode(tokens).hidden_states
    np.testing.assert_allclose(model.embed(lines)[1], hidden_states.mean(0), atol=1e-5)
    first_embeddings, second_embeddings = model.embed(lines, words=True)
    np.testing.assert_allclose(second_embeddings, hidden_states[1:-1], atol=1e-5)
    assert first_embeddings.shape == (5, 64) and not np.allclose(
        first_embeddings[2], second_embeddings[2], atol=0.01
    )  # "a", twice


@pytest.mark.parametrize("name", ["masked", "translator", "lstm_translator", "lstm_lm", "elmo", "word2vec"])
def test_blank_line_embedding_stacks_with_other_rows(name):
    path = Path(__file__).parents[1] / f"checkpoint/format_1/{name}.pt"
    model = fairseq_plugin.load(path, "cpu")
    lines = ["", "the cat", " \u200b"]
    expected = model.embed("the cat")
    rows = np.stack(model.embed(lines))
    assert rows.dtype == np.float32 and expected.any()
    np.testing.assert_array_equal(rows, [0 * expected, expected, 0 * expected])
    np.testing.assert_array_equal(model.embed(""), rows[0])
    assert np.concatenate(model.embed(lines, words=True)).shape == (2, len(expected))
    assert model.embed("", words=True).shape == (0, len(expected)) and model.embed([]) == []
    output_lines = run_cli_ok(f"embed {path}", "\n".join(lines)).splitlines()
    assert [len(line.split()) for line in output_lines] == [0, len(expected), 0]


def test_probabilities_sum_to_one_and_fast_agrees(classifier):
    model = fairseq_plugin.load(classifier)
    lines = ["I am not a baker.", "", "She likes the cat."]
    assert model.classify(lines) == model.classify(lines, fast=True) == ["negated", "", "plain fact"]
    assert sum(model.probabilities(lines[0]).values()) == pytest.approx(1)


def test_unsupported_method_error_names_the_task(model):
    assert not hasattr(model, "classify")
    with pytest.raises(InputError, match="is a translator, which does not support fill_mask; it supports translate"):
        model.fill_mask("a <mask>")
