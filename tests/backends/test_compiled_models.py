"""Compares compiled models with their checkpoints, and checks that an invalid directory is rejected."""

import copy
import json
import pickle
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import randomize_parameters, read_pairs, run_cli_expect_error, run_cli_ok

from fairseq_plugin import InputError, load
from fairseq_plugin.backends.compiled import storage
from fairseq_plugin.backends.cpu import low_rank_output
from fairseq_plugin.backends.cpu.runtime import gemm
from fairseq_plugin.checkpoint.files import read_checkpoint, read_state
from fairseq_plugin.checkpoint.metadata import METADATA_KEY
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.nn.transformer.stack import TransformerStack

MARKUP_LINES = ["Il aime <b>le chat</b>, %s. Elle est contente.", "", "Il a 1 250 chats."]
ARCHITECTURES = {
    "bart": {"layernorm_embedding": True, "encoder_learned_pos": True, "activation_fn": "gelu", "output_bias": True},
    "t5": {"rms_norm": True, "no_bias": True, "relative_positions": 8, "gated_feed_forward": True},
    "rotary": {"rotary_positions": True, "qk_norm": True, "attention_kv_heads": 2},
}


def export_model(checkpoint, output_directory, fast):
    run_cli_ok(f"export {checkpoint} --format compiled --output {output_directory}" + (" --fast" if fast else ""))
    return output_directory


def write_random_translator(template_path, path, options):
    """Writes a checkpoint with the vocabularies of `template_path`, its options updated, and random weights."""
    metadata = read_checkpoint(template_path).metadata
    metadata = replace(metadata, options=metadata.options | options)
    size = metadata.vocabularies["source"]["symbols"].count("\n") + 1
    weights = randomize_parameters(Transformer(metadata.options, size, size)).state_dict()
    torch.save({**read_state(template_path), "model": {METADATA_KEY: metadata.to_state(), **weights}}, path)
    return path


@pytest.fixture(scope="module")
def sources(corpus):
    return [french for french, _ in read_pairs(corpus / "test.tsv")] + MARKUP_LINES


@pytest.fixture(scope="module")
def compiled_translator(translator, tmp_path_factory):
    return export_model(translator, tmp_path_factory.mktemp("compiled") / "model", fast=True)


@pytest.fixture
def editable_directory(compiled_translator, tmp_path):
    return shutil.copytree(compiled_translator, tmp_path / "copy")


@pytest.mark.parametrize("fast", [False, True])
def test_translations_scores_and_alignments_equal_the_checkpoint(parametrized_translator, sources, fast, tmp_path):
    compiled = load(export_model(parametrized_translator, tmp_path / "model", fast))
    reference = load(parametrized_translator, "cpu", fast)
    assert compiled.is_fast == fast and str(compiled.device) == "cpu"
    assert compiled.translate(sources) == reference.translate(sources)
    assert compiled.translate(sources, json=True, nbest=2) == reference.translate(sources, json=True, nbest=2)
    assert compiled.translate(sources[0], beam=140) == reference.translate(sources[0], beam=140)
    page = "<p>Il aime <i>le chat</i>.</p>"
    assert compiled.translate_document(page, "html") == reference.translate_document(page, "html")
    assert pickle.loads(pickle.dumps(compiled)).translate(sources[0]) == reference.translate(sources[0])
    file_fields = {"checkpoint": None, "file_bytes": None}
    assert compiled.info() | file_fields == reference.info() | file_fields


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_int8_architectures_with_a_low_rank_output_equal_the_checkpoint(
    translator, sources, architecture, tmp_path, monkeypatch
):
    monkeypatch.setattr(low_rank_output, "should_use_low_rank", lambda *_: True)
    checkpoint = write_random_translator(translator, tmp_path / "model.pt", ARCHITECTURES[architecture])
    compiled, reference = load(export_model(checkpoint, tmp_path / "model", True)), load(checkpoint, "cpu", True)
    assert "down" in next(iter(storage.read_document(tmp_path / "model")[0]["outputs"].values()))
    options = {"as_is": True, "json": True, "beam": 2}
    assert compiled.translate(sources[:6], **options) == reference.translate(sources[:6], **options)


@pytest.mark.parametrize("fast", [False, True])
def test_classifier_and_embeddings_equal_the_checkpoint(classifier, corpus, fast, tmp_path):
    lines = [english for _, english in read_pairs(corpus / "test.tsv")] + ["", "He is not happy today. " * 200]
    compiled, reference = load(export_model(classifier, tmp_path / "model", fast)), load(classifier, "cpu", fast)
    tolerance = 0 if fast else 1e-4
    assert compiled.classify(lines) == reference.classify(lines)
    for actual, expected in zip(compiled.probabilities(lines), reference.probabilities(lines), strict=True):
        assert actual == pytest.approx(expected, abs=tolerance)
    for words in (False, True):
        actual, expected = (np.vstack(model.embed(lines, words)) for model in (compiled, reference))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_direction_that_was_not_exported_is_an_error(translator, tmp_path, monkeypatch):
    monkeypatch.setattr(low_rank_output, "should_use_low_rank", lambda *_: True)
    run_cli_ok(f"export {translator} --format compiled --fast --directions fr-en --output {tmp_path}/model")
    model = load(tmp_path / "model")
    assert model.info()["directions"] == ["fr-en"]
    with pytest.raises(InputError, match="compiled only for fr-en"):
        model.pipeline.backend.get_output_layer(model.pipeline.special_ids._replace(source_prefix=[5]))


def test_commands_import_neither_torch_nor_fairseq(compiled_translator, classifier, tmp_path):
    compiled_classifier = export_model(classifier, tmp_path / "classifier", fast=True)
    (tmp_path / "input.txt").write_text("Il aime <b>le chat</b>.\n" * 300, encoding="utf-8")
    script = f"""
import sys
from fairseq_plugin.cli import main
for command in ("translate", "translate --json", "embed"):
    assert main([*command.split(), {str(compiled_translator)!r}, "--input", "{tmp_path}/input.txt"]) == 0
assert main(["classify", {str(compiled_classifier)!r}, "--input", "{tmp_path}/input.txt"]) == 0
assert main(["info", {str(compiled_translator)!r}]) == 0
slow_imports = ["numpy.random", "fairseq_plugin.data.readers.corpora", "fairseq_plugin.api.tagging"]
assert "numba" in sys.modules or sys.modules.keys().isdisjoint(slow_imports)
import fairseq_plugin.server.listener
assert sys.modules.keys().isdisjoint(["torch", "fairseq"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("He likes <b>the cat</b>.\n") == 300


def test_eager_features_and_conflicting_flags_are_errors(compiled_translator, translator, masked_lm, tmp_path):
    for command in ("score", "similar", "generate"):
        assert "needs the eager model" in run_cli_expect_error(f"{command} {compiled_translator}", "a\tb")
    for flag in ("--device cuda", "--backend eager"):
        assert f"remove {flag}" in run_cli_expect_error(f"translate {compiled_translator} {flag}")
    compiled_masked_lm = export_model(masked_lm, tmp_path / "model", fast=False)
    assert "use the checkpoint" in run_cli_expect_error(f"fill-mask {compiled_masked_lm}", "He <mask>.")
    assert "export it with --fast" in run_cli_expect_error(f"embed {compiled_masked_lm} --fast")
    export_command = f"export {translator} --output {tmp_path}/other"
    assert "only to --format compiled" in run_cli_expect_error(f"{export_command} --format huggingface --fast")


def test_export_rejects_an_edit_to_the_embedding_code(translator, tmp_path, monkeypatch):
    original = TransformerStack.embed_inputs

    def embed_inputs(self, tokens, positions, segment_ids=None):
        return original(self, tokens, positions, segment_ids) * 1.01

    monkeypatch.setattr(TransformerStack, "embed_inputs", embed_inputs)
    monkeypatch.setattr("fairseq_plugin.convert.compiled.require_unmodified_modules", lambda *_: None)
    message = run_cli_expect_error(f"export {translator} --format compiled --output {tmp_path}/model")
    assert "the exported encoder embedding differs" in message and not (tmp_path / "model").exists()


def test_8_bit_weights_are_requantized_for_a_cpu_that_saturates(translator, sources, tmp_path, monkeypatch):
    weights = gemm.LinearWeights(np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32))
    packed = gemm.pack_int8_linear(weights, 127)
    monkeypatch.setattr(gemm, "detect_int8_weight_max", lambda: 63)
    panels, (scales, sums, _) = gemm.adapt_int8_weights(packed)
    matrix = gemm.unpack_panels(panels, 32)
    assert (matrix == np.rint(gemm.unpack_panels(packed.panels, 32) * (63 / 127))).all()
    assert np.abs(matrix).max() == 63 and (sums == matrix.sum(0)).all()
    assert (np.abs(matrix * scales - weights.weight.T) <= 0.75 * scales).all()
    directory = export_model(translator, tmp_path / "model", fast=True)
    assert load(directory).translate(sources, json=True) == load(translator, "cpu", True).translate(sources, json=True)


@pytest.mark.parametrize("name", [storage.HEADER_FILENAME, storage.DOCUMENT_FILENAME, storage.ARRAYS_FILENAME])
def test_truncated_edited_or_missing_file_is_an_error(editable_directory, name):
    path = editable_directory / name
    data = path.read_bytes()
    middle = len(data) // 2
    for content in (b"", data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], None):
        path.unlink()
        if content is not None:
            path.write_bytes(content)
        assert "is not a valid compiled model" in run_cli_expect_error(f"translate {editable_directory}")


def test_newer_format_version_is_an_error(editable_directory):
    (editable_directory / storage.HEADER_FILENAME).write_text(json.dumps({"format_version": 99}))
    assert "format version 99" in run_cli_expect_error(f"translate {editable_directory}")


def list_leaves(value):
    """Yields (container, key) for each value that is not a dict or a list."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from list_leaves(child) if isinstance(child, dict | list) else [(value, key)]


def test_inconsistent_document_with_valid_checksums_is_an_error(compiled_translator, tmp_path):
    """Every array and size must match another one, and no other edit may crash."""
    original, _ = storage.read_document(compiled_translator)
    rng = random.Random(0)
    for index in range(120):
        document = copy.deepcopy(original)
        container, key = rng.choice(list(list_leaves([document[name] for name in ("encoder", "decoder", "outputs")])))
        value = container[key]
        if isinstance(value, np.ndarray):
            container[key] = rng.choice([value[:-16], value[..., :-16], value[None], value.astype(np.uint16)[:1]])
        elif key == "feature_count":
            container[key] = value + rng.choice([-16, 1, 16])
        else:
            container[key] = rng.choice([-1, 0, 1, 3, 1 << 40, None, "add", "unknown", 0.5])
        directory = tmp_path / str(index)
        directory.mkdir()
        storage.write_document(document, directory)
        must_fail = isinstance(value, np.ndarray) or key == "feature_count"
        with pytest.raises(InputError, match="not a valid compiled model") if must_fail else suppress(InputError):
            load(directory).translate("Il aime le chat.", beam=1)
        shutil.rmtree(directory)
