"""The cache of compiled checkpoints: its results, its invalidation, its size limit and its failures."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import read_pairs, run_cli_ok

from fairseq_plugin import InputError, load
from fairseq_plugin.api import model_cache
from fairseq_plugin.api.model_cache import open_cached_model
from fairseq_plugin.backends.compiled import cache
from fairseq_plugin.backends.compiled.storage import ARRAYS_FILENAME
from fairseq_plugin.convert import compiled

DEFAULT_DIRECTION = None, None


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(cache.SIZE_VARIABLE, raising=False)
    return tmp_path / "cache" / "fairseq-plugin" / "models"


@pytest.fixture(scope="module")
def sources(corpus):
    return [french for french, _ in read_pairs(corpus / "test.tsv")[:8]] + ["Il aime <b>le chat</b>, %s."]


@pytest.fixture
def checkpoint(translator, tmp_path):
    return shutil.copy(translator, tmp_path / "model.pt")


def scale_encoder_weights(path):
    """Replaces the checkpoint with another of the same size and modification time."""
    state, stat = torch.load(path, weights_only=False), os.stat(path)
    next(value for key, value in state["model"].items() if key.startswith("encoder.layers.0")).mul_(3)
    with open(f"{path}.tmp", "wb") as file:
        torch.save(state, file)
    os.replace(f"{path}.tmp", path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_repeated_command_prints_the_same_output_without_torch(translator, sources, cache_directory):
    text = "\n".join(sources)
    expected = run_cli_ok(f"translate {translator} --fast --device cpu --json", text)
    assert not cache_directory.exists()  # this process has imported torch
    script = "import sys; from fairseq_plugin.cli import main; main(); print('torch' in sys.modules)"

    def run_command(*arguments):
        command = [sys.executable, "-c", script, *arguments, str(translator), "--fast", "--device", "cpu"]
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)

    first_run, second_run = run_command("translate", "--json"), run_command("translate", "--json")
    assert first_run.stdout == f"{expected}True\n" and str(cache_directory) in first_run.stderr
    assert second_run.stdout == f"{expected}False\n" and not second_run.stderr
    assert run_command("embed", "--user-dir", "fairseq_plugin").stdout.endswith("True\n")


def test_replaced_checkpoint_is_compiled_again(checkpoint, sources, cache_directory):
    results = []
    for _ in range(2):
        scale_encoder_weights(checkpoint)
        results.append(open_cached_model(checkpoint, "cpu", DEFAULT_DIRECTION).translate(sources, json=True))
        assert results[-1] == load(checkpoint, "cpu", fast=True).translate(sources, json=True)
    assert results[0] != results[1] and len(list(cache_directory.iterdir())) == 2


def test_checkpoint_that_changes_during_compilation_is_not_stored(checkpoint, cache_directory, monkeypatch):
    compile_for_direction = compiled.compile_for_direction

    def replace_and_compile(path, *arguments):
        scale_encoder_weights(path)
        return compile_for_direction(path, *arguments)

    monkeypatch.setattr(compiled, "compile_for_direction", replace_and_compile)
    assert open_cached_model(checkpoint, "cpu", DEFAULT_DIRECTION) is None
    assert not list(cache_directory.iterdir())


def test_cache_key_covers_options_source_code_and_processor(translator, checkpoint, tmp_path, monkeypatch):
    (tmp_path / "layers.py").write_text("SCALE = 1")
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path)
    keys = [cache.compute_cache_key(checkpoint, DEFAULT_DIRECTION)]
    assert cache.compute_cache_key(translator, DEFAULT_DIRECTION) == keys[0]
    keys.append(cache.compute_cache_key(checkpoint, (None, "de")))
    (tmp_path / "layers.py").write_text("SCALE = 2")
    keys.append(cache.compute_cache_key(checkpoint, DEFAULT_DIRECTION))
    monkeypatch.setattr(cache, "describe_target", lambda: "another processor")
    keys.append(cache.compute_cache_key(checkpoint, DEFAULT_DIRECTION))
    assert len(set(keys)) == 4


def test_corrupt_entry_is_replaced(translator, sources, cache_directory):
    expected = open_cached_model(translator, "cpu", DEFAULT_DIRECTION).translate(sources)
    (arrays_path,) = cache_directory.glob(f"*/{ARRAYS_FILENAME}")
    data = arrays_path.read_bytes()
    arrays_path.write_bytes(data[:-1])
    model = open_cached_model(translator, "cpu", DEFAULT_DIRECTION)
    assert model.translate(sources) == expected and arrays_path.read_bytes() == data
    assert model.checkpoint.name == str(translator)
    assert cache_directory.stat().st_mode & 0o077 == 0


def test_least_recently_used_entries_are_evicted(cache_directory):
    store = cache.CompiledModelCache(cache_directory, max_bytes=250)

    def add_entry(key, content=bytes(100)):
        with store.create_entry(key) as directory:
            (directory / ARRAYS_FILENAME).write_bytes(content)

    for timestamp, key in enumerate(["first", "second"]):
        add_entry(key)
        os.utime(cache_directory / key, (timestamp, timestamp))
    assert store.find_entry("first")
    add_entry("third")
    add_entry("third", b"from a concurrent process")
    assert sorted(entry.name for entry in cache_directory.iterdir()) == ["first", "third"]
    assert (store.find_entry("third") / ARRAYS_FILENAME).read_bytes() == bytes(100)


def test_cache_is_bypassed_where_it_does_not_apply(translator, lstm_translator, cache_directory, tmp_path, monkeypatch):
    (tmp_path / "empty.pt").touch()
    for path in (lstm_translator, tmp_path / "missing.pt", tmp_path / "empty.pt", tmp_path):
        assert open_cached_model(path, "cpu", DEFAULT_DIRECTION) is None
    assert open_cached_model(translator, "cuda", DEFAULT_DIRECTION) is None
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(model_cache, "_GPU_DEVICE_FILES", [tmp_path])
    assert open_cached_model(translator, None, DEFAULT_DIRECTION) is None
    for size_mb in ("0", str(os.path.getsize(translator) - 1 >> 20)):
        monkeypatch.setenv(cache.SIZE_VARIABLE, size_mb)
        assert open_cached_model(translator, "cpu", DEFAULT_DIRECTION) is None
    assert not list(cache_directory.iterdir())


def test_unwritable_cache_is_bypassed(translator, tmp_path):
    (tmp_path / "cache").touch()
    assert open_cached_model(translator, "cpu", DEFAULT_DIRECTION) is None


def test_invalid_cache_size_is_an_error(translator, monkeypatch):
    monkeypatch.setenv(cache.SIZE_VARIABLE, "4GB")
    with pytest.raises(InputError, match="FAIRSEQ_PLUGIN_MODEL_CACHE_MB must be an integer .* got '4GB'"):
        open_cached_model(translator, "cpu", DEFAULT_DIRECTION)
