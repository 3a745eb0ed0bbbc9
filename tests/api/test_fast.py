"""--fast, through each interface."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import parse_output_lines, read_pairs, run_cli_ok, run_fairseq

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.backends.cpu import low_rank_output


@pytest.fixture(scope="module")
def sources(corpus):
    return [french for french, _ in read_pairs(corpus / "test.tsv")]


def test_fast_translations_match_across_interfaces(translator, sources):
    lines = [*sources, "Il aime <b>le chat</b>.", "{name} est contente."]
    model = fairseq_plugin.load(translator)
    text = "\n".join(lines)
    fast = model.translate(lines, fast=True)
    assert sum(map(str.__eq__, fast, model.translate(lines), strict=True)) >= len(lines) - 2
    assert fairseq_plugin.load(translator, fast=True).translate(lines, batch_size=1) == fast
    assert run_cli_ok(f"translate {translator} --fast", text).splitlines() == fast
    output = run_fairseq("interactive", f". --task notes_translation --path {translator} --fast", text)
    assert parse_output_lines(output, "D") == fast


def test_fast_generate_is_quantized_and_batch_invariant(translator, translation_data, sources):
    command = f"{translation_data} --task notes_translation --path {translator} --cpu"
    exact, fast, unbatched = (
        run_fairseq("generate", f"{command} {flags}") for flags in ("", "--fast", "--fast --batch-size 1")
    )
    assert parse_output_lines(fast, "P") == parse_output_lines(unbatched, "P") != parse_output_lines(exact, "P")
    expected = fairseq_plugin.load(translator, "cpu").translate(sources, fast=True, as_is=True)
    assert parse_output_lines(fast, "D") == expected
    with pytest.raises(InputError, match="--fast supports only plain beam search"):
        run_fairseq("generate", f"{command} --fast --print-alignment")


def test_low_rank_output_matches_full_vocabulary(translator, sources, monkeypatch):
    expected = fairseq_plugin.load(translator, "cpu", fast=True).translate(sources)
    monkeypatch.setattr(low_rank_output, "should_use_low_rank", lambda *_: True)
    model = fairseq_plugin.load(translator, "cpu", fast=True)
    assert sum(map(str.__eq__, model.translate(sources), expected, strict=True)) >= len(expected) - 2
    assert len(model.pipeline.backend.get_output_layer.layers) == 1


def test_gpu_uses_fp16_with_rms_norm_except_for_t5(translator):
    model = fairseq_plugin.load(translator, "cpu")
    model.checkpoint.metadata.options["rms_norm"] = True
    t5_model = fairseq_plugin.load(Path(__file__).parents[1] / "checkpoint/format_2/fine_tuned_t5.pt", "cpu")
    assert model._get_half_dtype() == torch.float16 != t5_model._get_half_dtype()
    model.device = t5_model.device = torch.device("cuda")  # choosing the precision does not use the device
    assert model._uses_half_precision(fast=False, precision="auto")
    assert not t5_model._uses_half_precision(fast=False, precision="auto")


def test_fast_model_pickles_and_does_not_reread_its_file(translator, tmp_path):
    path = shutil.copy(translator, tmp_path / "model.pt")
    model = fairseq_plugin.load(path, fast=True)
    restored = pickle.loads(pickle.dumps(model))
    path.write_bytes(bytes(path.stat().st_size))
    assert model.translate("Il aime le chat.") == restored.translate("Il aime le chat.") == "He likes the cat."
    assert model.similar("chat") and model.attention("Il aime le chat.").translation == "He likes the cat."


def test_fast_embed_and_fill_mask_are_accurate_and_batch_invariant(masked_lm):
    model = fairseq_plugin.load(masked_lm, "cpu")
    lines = ["I <mask> a student.", "", "She likes the big <mask>."]
    exact, fast, unbatched = (
        np.hstack(model.embed(lines, **options)) for options in ({}, {"fast": True}, {"fast": True, "batch_size": 1})
    )
    assert 1e-4 < abs(fast - exact).max() < 0.1 and np.array_equal(fast, unbatched)
    assert run_cli_ok(f"fill-mask {masked_lm} --fast", lines[0]) == model.fill_mask(lines[0]) + "\n"
    assert model.fill_mask("no mask", fast=True) == "no mask"


def test_fast_probabilities_are_accurate_and_batch_invariant(classifier):
    model = fairseq_plugin.load(classifier, "cpu")
    lines = ["I am not a baker.", "She likes the big cat."]
    exact = model.probabilities(lines)
    fast = model.probabilities(lines, fast=True)
    assert exact != fast == model.probabilities(lines, 1, fast=True) and fast[0] == pytest.approx(exact[0], abs=0.02)
