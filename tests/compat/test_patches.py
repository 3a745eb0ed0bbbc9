"""The start-up hook, and the patches that also apply to upstream models."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.file_io import PathManager
from fairseq.ngram_repeat_block import NGramRepeatBlock
from support import BIN_DIRECTORY


def run_python(code, cwd):
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, check=True, capture_output=True, text=True).stdout


def test_startup_hook_imports_nothing_into_other_programs(tmp_path):
    module_names = json.loads(run_python("import sys, json; print(json.dumps(list(sys.modules)))", tmp_path))
    assert "fairseq_plugin_startup" in module_names
    assert not {"torch", "fairseq", "hydra", "fairseq_plugin", "dataclasses"} & set(module_names)


def test_fairseq_import_patches_no_other_library(tmp_path):
    code = """
import builtins, dataclasses, sys, numpy, torch
get_functions = lambda: (builtins.__build_class__, dataclasses.dataclass, dataclasses._get_field, torch.load)
original_functions = get_functions()
import fairseq
@dataclasses.dataclass
class UserConfig: pass
print(get_functions() == original_functions, UserConfig.__hash__, "int" in vars(numpy), "fairseq_plugin" in sys.modules)
"""
    assert run_python(code, tmp_path).splitlines()[-1] == "True None False False"


@pytest.mark.parametrize("first_import", ["fairseq", "fairseq_plugin"])
def test_user_dir_registers_from_any_directory_in_either_import_order(first_import, tmp_path):
    code = f"""
import argparse, {first_import}, fairseq
fairseq.utils.import_user_module(argparse.Namespace(user_dir="fairseq_plugin"))
print("notes_transformer" in fairseq.models.ARCH_MODEL_REGISTRY)
"""
    assert run_python(code, tmp_path).splitlines()[-1] == "True"


def test_upstream_transformer_trains_and_generates_without_user_dir(translation_data, upstream_flags, tmp_path):
    bleu_flags = '--eval-bleu --eval-bleu-args {"max_len_b":4}'
    for command in (
        f"fairseq-train {translation_data} {upstream_flags} --max-update 2 {bleu_flags}",
        f"fairseq-generate {translation_data} --path checkpoints/checkpoint_last.pt --max-len-b 4",
    ):
        result = subprocess.run(f"{BIN_DIRECTORY}/{command}".split(), cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert "Generate test with beam=5" in result.stdout


def test_upstream_ngram_blocking_finds_repeats_in_padded_buffer():
    tokens = torch.tensor([[2, 5, 6, 5, 1, 1]])
    log_probs = NGramRepeatBlock(2, use_extension=False)(tokens, torch.zeros(1, 8), bsz=1, beam_size=1, step=3)
    assert log_probs.isinf().nonzero().tolist() == [[0, 6]]


def test_failed_copy_preserves_previous_checkpoint(tmp_path, monkeypatch):
    def simulate_full_disk(source_path, destination_path):
        Path(destination_path).write_bytes(b"")
        raise OSError("No space left on device")

    (tmp_path / "new.pt").write_text("new")
    (tmp_path / "last.pt").write_text("old")
    monkeypatch.setattr(shutil, "copyfile", simulate_full_disk)
    with pytest.raises(OSError, match="No space"):
        PathManager.copy(str(tmp_path / "new.pt"), str(tmp_path / "last.pt"), overwrite=True)
    assert (tmp_path / "last.pt").read_text() == "old"


def test_config_is_unchanged_by_skipping_parent_copies(monkeypatch):
    def build_config():
        args = options.parse_args_and_arch(options.get_training_parser(), ["data", "--arch", "transformer"])
        config = convert_namespace_to_omegaconf(args)
        config.eval_lm = config.checkpoint
        config.eval_lm.save_dir = "elsewhere"
        assert config.eval_lm._get_parent() is config and config.checkpoint.save_dir == "checkpoints"
        return config.dataset.max_tokens_valid, repr(config)

    patched_config = build_config()
    monkeypatch.setattr("omegaconf.basecontainer.copy", copy)
    assert patched_config == build_config()
