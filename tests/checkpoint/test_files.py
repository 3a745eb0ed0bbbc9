"""Safe loading, validation and averaging of checkpoint files."""

import os
import pickle
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import (
    TRANSLATION_FLAGS,
    load_checkpoint_weights,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.checkpoint.embeddings import get_embedding_matrix
from fairseq_plugin.checkpoint.files import read_checkpoint, read_torch_file

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"


def save_edited_checkpoint(input_path, output_path, edit_state):
    state = torch.load(input_path, weights_only=True)
    edit_state(state)
    torch.save(state, output_path)
    return output_path


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_call_is_not_executed(translation_data, translator, tmp_path):
    marker_path = tmp_path / "executed"
    path = save_edited_checkpoint(
        translator, tmp_path / "unsafe.pt", lambda state: state.update(extra=MkdirOnUnpickle(marker_path))
    )
    assert "objects other than tensors" in run_cli_expect_error(f"translate {path}")
    with pytest.raises((pickle.UnpicklingError, InputError)):
        run_fairseq("generate", f"{translation_data} --task notes_translation --path {path}")
    assert not marker_path.exists()


def test_config_string_is_not_evaluated(translation_data, translator, tmp_path):
    marker_path = tmp_path / "executed"
    model_config = Namespace(_name="fconv", arch="fconv", encoder_layers=f"__import__('os').mkdir('{marker_path}')")
    path = save_edited_checkpoint(
        translator, tmp_path / "unsafe.pt", lambda state: state["cfg"].update(model=model_config)
    )
    with pytest.raises(InputError, match="cannot run fconv"):
        run_fairseq("generate", f"{translation_data} --task notes_translation --path {path}")
    assert fairseq_plugin.load(path).translate("Il aime le chat.") == "He likes the cat."
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("arch", "option", "message"),
    [
        ("fconv_lm", "decoder_layers", "names the model fconv_lm"),
        ("lstm_lm", "adaptive_softmax_cutoff", "adaptive_softmax_cutoff in its config is not a list of integers"),
    ],
)
def test_config_string_is_not_evaluated_by_validate_or_lm_path(
    translation_data, translator, tmp_path, arch, option, message
):
    marker_path = tmp_path / "executed"
    config = {
        "model": {"_name": arch, option: f"__import__('os').mkdir('{marker_path}')"},
        "task": {"_name": "language_modeling", "data": str(translation_data)},
    }
    path = save_edited_checkpoint(translator, tmp_path / "unsafe.pt", lambda state: state["cfg"].update(config))
    for command, flags in (("validate", f"--path {path}"), ("generate", f"--path {translator} --lm-path {path}")):
        with pytest.raises(InputError, match=message):
            run_fairseq(command, f"{translation_data} --task notes_translation {flags}")
    assert not marker_path.exists()


def test_fairseq_commands_report_truncated_checkpoint(translation_data, translator, tmp_path):
    (tmp_path / "checkpoint_last.pt").write_bytes(translator.read_bytes()[:50_000])
    with pytest.raises(InputError, match="checkpoint_last.pt is not a checkpoint, or is corrupt or truncated"):
        run_fairseq("generate", f"{translation_data} --task notes_translation --path {tmp_path}/checkpoint_last.pt")
    with pytest.raises(InputError, match="corrupt or truncated"):
        run_training(translation_data, tmp_path, TRANSLATION_FLAGS)


def test_legacy_serialization_is_read_exactly_and_safely(tmp_path):
    path = tmp_path / "legacy.pt"
    matrix = torch.randn(6, 4).half()
    state = {"matrix": matrix, "view": matrix[2:, 1], "ids": torch.arange(5), "empty": torch.empty(0), "name": "été"}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    loaded_state = read_torch_file(path)
    assert loaded_state.pop("name") == state.pop("name")
    torch.testing.assert_close(loaded_state, state, atol=0, rtol=0)
    for key in ("matrix", "empty"):  # truncated in a storage's values, then in its element count
        torch.save({key: state[key]}, path, _use_new_zipfile_serialization=False)
        path.write_bytes(path.read_bytes()[:-3])
        with pytest.raises(InputError, match="corrupt or truncated"):
            read_torch_file(path)
    torch.save({"model": print}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="objects other than tensors"):
        read_torch_file(path)


def test_commands_load_legacy_serialization(translator, translation_data, tmp_path):
    path = tmp_path / "legacy.pt"
    torch.save(torch.load(translator, weights_only=True), path, _use_new_zipfile_serialization=False)
    assert run_cli_ok(f"translate {path}", "Il aime le chat.") == "He likes the cat.\n"
    assert "BLEU = " in run_fairseq("generate", f"{translation_data} --task notes_translation --path {path}")


def test_invalid_checkpoints_are_rejected(translator, tmp_path):
    (tmp_path / "truncated.pt").write_bytes(translator.read_bytes()[:50_000])
    assert "corrupt or truncated" in run_cli_expect_error(f"translate {tmp_path}/truncated.pt")
    assert "not found" in run_cli_expect_error(f"translate {tmp_path}/missing.pt")
    key = "decoder.layers.1.cross_attn.out.bias"
    path = save_edited_checkpoint(translator, tmp_path / "nan.pt", lambda state: state["model"][key].fill_(torch.nan))
    assert f"NaN or infinite weights in {key}" in run_cli_expect_error(f"translate {path}")
    path = save_edited_checkpoint(
        translator, tmp_path / "newer.pt", lambda state: state["model"]["_extra_state"].update(format_version=99)
    )
    assert "newer fairseq-plugin" in run_cli_expect_error(f"translate {path}")


def add_unused_tensor(state):
    state["model"]["encoder.gate"] = torch.ones(4)


def add_custom_module(state):
    state["model"]["_extra_state"]["custom_modules"] = ["GatedEncoder"]


@pytest.mark.parametrize(
    ("edit_state", "message"),
    [(add_unused_tensor, "has the tensor encoder.gate"), (add_custom_module, "the custom class GatedEncoder")],
)
@pytest.mark.parametrize("filename", ["word2vec.pt", "translator.pt", "masked.pt"])
def test_modified_checkpoint_is_rejected_by_embedding_commands_but_not_info(tmp_path, filename, edit_state, message):
    path = shutil.copy(FORMAT_1_DIRECTORY / filename, tmp_path / "model.pt")
    expected_info = fairseq_plugin.load(path).info()
    save_edited_checkpoint(path, path, edit_state)
    assert message in run_cli_expect_error(f"export {path} --format word2vec --output {tmp_path}/vectors.txt")
    assert not (tmp_path / "vectors.txt").exists()
    assert message in run_cli_expect_error(f"similar {path}", "the")
    assert message in run_cli_expect_error(f"embed {path}", "the")

    assert fairseq_plugin.load(path).info() == {**expected_info, "file_bytes": path.stat().st_size}
    assert expected_info["arch"] in run_cli_ok(f"info {path}")
    embeddings, _ = get_embedding_matrix(read_checkpoint(path), allow_custom_network=True)
    assert len(embeddings) == expected_info["vocabulary"]["source"]


def test_rms_norm_does_not_imply_t5():
    metadata = read_checkpoint(FORMAT_1_DIRECTORY / "translator.pt").metadata
    assert not replace(metadata, options={**metadata.options, "rms_norm": True}).is_t5


def test_average_computes_mean_weights(translation_data, translator, tmp_path):
    key = "encoder.layers.0.self_attn.out.bias"
    shifted_path = save_edited_checkpoint(
        translator, tmp_path / "shifted.pt", lambda state: state["model"][key].add_(0.02)
    )
    mean_path = tmp_path / "mean.pt"
    run_cli_ok(f"average {translator} {shifted_path} --output {mean_path}")
    expected = load_checkpoint_weights(translator)
    expected[key] += 0.01
    torch.testing.assert_close(load_checkpoint_weights(mean_path), expected)
    assert "BLEU" in run_fairseq("generate", f"{translation_data} --task notes_translation --path {mean_path}")
    assert "--overwrite" in run_cli_expect_error(f"average {translator} --output {mean_path}")
    message = run_cli_expect_error(f"average {translator} {FORMAT_1_DIRECTORY}/masked.pt --output {tmp_path}/mixed.pt")
    assert "they differ in model family" in message
    assert not (tmp_path / "mixed.pt").exists()


def test_loaded_model_is_unaffected_by_overwriting_its_file(translator, tmp_path):
    path = shutil.copy(translator, tmp_path / "model.pt")
    model = fairseq_plugin.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert model.translate("Il aime le chat.") == "He likes the cat."
