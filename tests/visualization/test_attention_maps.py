"""Attention weights, their file formats and their size limits."""

import html
import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import run_cli_expect_error, run_cli_ok

import fairseq_plugin
from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.nn.transformer.attention import capture_attention_weights
from fairseq_plugin.pipelines.attention import get_attention_modules
from fairseq_plugin.visualization import page

PARAGRAPH = "Il aime le chat. Nous ne cherchons pas la maison."


@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [
        ("translator", {"encoder": (2, 4), "decoder": (2, 4), "cross": (2, 4)}),
        ("lstm_translator", {"cross": (1, 1)}),
        ("masked_lm", {"encoder": (2, 4)}),
        ("classifier", {"encoder": (2, 4)}),
        ("notes_transformer_lm", {"decoder": (2, 8)}),
    ],
)
def test_attention_rows_sum_to_one_and_decoder_is_causal(name, expected_shapes, request, get_language_model):
    path = get_language_model(name) if name.startswith("notes_") else request.getfixturevalue(name)
    model = fairseq_plugin.load(path)
    attention = model.attention(PARAGRAPH)
    assert {kind: weights.shape[:2] for kind, (weights, _, _) in attention.maps.items()} == expected_shapes
    for kind, (weights, queries, keys) in attention.maps.items():
        assert weights.shape[2:] == (len(queries), len(keys))
        np.testing.assert_allclose(weights.sum(3), 1, atol=1e-5)
        assert np.triu(weights, 1).any() == (kind != "decoder")
    assert attention.translation == (model.translate(PARAGRAPH) if "translator" in name else None)


@torch.no_grad()
def test_attention_masks_padding_and_is_batch_invariant(masked_lm):
    model = fairseq_plugin.load(masked_lm, "cpu")
    unbatched_weights = model.attention("I am")["encoder"].weights
    with capture_attention_weights() as weights_by_module:
        model.network.extract_features(pad_batch([model.pipeline.encode("I am"), model.pipeline.encode(PARAGRAPH)]))
    batched_weights = weights_by_module[get_attention_modules(model.network)["encoder"][1]]
    assert not batched_weights[0, :, :, 4:].any()
    np.testing.assert_allclose(batched_weights[0, :, :4, :4], unbatched_weights[1], atol=1e-5)


def test_npz_output_matches_api_and_command_prints_translation(translator, tmp_path):
    model = fairseq_plugin.load(translator)
    lines = ["Il aime le chat.", "", "Elle est contente."]
    assert run_cli_ok(f"attention {translator} --output {tmp_path}/one.npz", lines[0]) == "He likes the cat.\n"
    arrays = np.load(tmp_path / "one.npz")
    assert "".join(arrays["cross_queries"]) == "Helikesthecat.</s>"
    assert np.array_equal(arrays["cross"], model.attention(lines[0])["cross"].weights)
    output = run_cli_ok(f"attention {translator} --output {tmp_path}/all.npz", "\n".join(lines))
    assert output.splitlines() == model.translate(lines)
    assert np.array_equal(np.load(tmp_path / "all.npz")["3/encoder"], model.attention(lines[2])["encoder"].weights)


def test_png_heatmap_shows_weights_and_accepts_math_characters(masked_lm, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    attention = fairseq_plugin.load(masked_lm).attention("I am")
    attention["encoder"].keys[1] = r"$\frac{$"  # matplotlib would reject this as a malformed formula
    attention["encoder"].weights[1, 2] = np.eye(4)[[1, 3, 0, 0]]
    attention.save(tmp_path / "a.png", layer=2, head=3)
    cells = image.imread(tmp_path / "a.png")[70 + 16 :: 32, 190 + 16 :: 32, 0][:4, :4]
    assert np.array_equal(cells < 0.2, attention["encoder"].weights[1, 2] == 1)


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("a.pdf", "I am", "must end in .html, .png, .npz"),
        ("a.html --layer 3", "I am", "--layer must be in [1, 2], got 3"),
        ("a.html --kind cross", "I am", "--kind cross is not available for this model; expected encoder"),
        ("a.html", "\n", "contains no text"),
        ("a.png", "I am\nYou are", "a .png shows one line"),
        ("a.npz", "I\n" + "am " * 600, "line 2: 602 tokens, but attention is shown for at most 512"),
    ],
    ids=range(6),
)
def test_invalid_attention_input_reports_error_and_writes_no_file(masked_lm, tmp_path, flags, text, message):
    assert message in run_cli_expect_error(f"attention {masked_lm} --output {tmp_path}/{flags}", text)
    assert not list(tmp_path.iterdir())


def test_model_without_attention_reports_error(word_vectors, tmp_path):
    assert "which has no attention" in run_cli_expect_error(
        f"attention {word_vectors} --output {tmp_path}/a.html", "cat"
    )


def test_page_size_limit_is_checked_before_inference(masked_lm, tmp_path):
    # 2 layers of 4 heads, 500² weights each, at 8 characters for 3 weights: 5.33 MB a line.
    with mock.patch("fairseq_plugin.pipelines.attention.record_attention_weights") as record_mock:
        message = run_cli_expect_error(
            f"attention {masked_lm} --output {tmp_path}/a.html", "\n" + ("am " * 498 + "\n") * 60
        )
    assert "at least 320 MB, and exceeds the size limit of 250 MB at line 48" in message
    assert not record_mock.called and not list(tmp_path.iterdir())


def test_page_size_limit_uses_actual_size_for_translation(translator, tmp_path, monkeypatch):
    """The page size is known only after translation, and markup has no attention weights."""
    text = f"<a href='{'x' * 300}'>Il</a> aime le chat.\n{PARAGRAPH}\n"
    run_cli_ok(f"attention {translator} --output {tmp_path}/a.html", text)
    page_html = (tmp_path / "a.html").read_text(encoding="utf-8")
    weight_bytes = sum(map(len, re.findall(r'type="text/plain">(.*?)<', page_html)))
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", weight_bytes)
    run_cli_ok(f"attention {translator} --output {tmp_path}/a.html --overwrite", text)
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", weight_bytes - 30)
    assert "at line 2" in run_cli_expect_error(f"attention {translator} --output {tmp_path}/a.html --overwrite", text)
    assert (tmp_path / "a.html").read_text(encoding="utf-8") == page_html
    run_cli_ok(f"attention {translator} --output {tmp_path}/a.npz", text)
    # The encoder's weights alone exceed the limit.
    with mock.patch("fairseq_plugin.pipelines.attention.record_attention_weights") as record_mock:
        assert "exceeds the size limit" in run_cli_expect_error(
            f"attention {translator} --output {tmp_path}/b.html", text * 10
        )
    assert not record_mock.called


def test_notebook_html_reports_page_size_limit(masked_lm, monkeypatch):
    monkeypatch.setattr(page, "MAX_PAGE_BYTES", 100)
    notebook_html = fairseq_plugin.load(masked_lm).attention("<b>I am")._repr_html_()
    assert (
        "exceeds the size limit" in notebook_html
        and html.escape("<b>I am") in notebook_html
        and "<iframe" not in notebook_html
    )
