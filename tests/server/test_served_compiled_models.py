"""Serves compiled models, alone and beside checkpoints."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from server_support import post_translation, serve_models
from support import read_pairs, run_cli_ok

from fairseq_plugin import load
from fairseq_plugin.backends import search_pool


@pytest.fixture(scope="module")
def compiled_translator(translator, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served") / "compiled"
    run_cli_ok(f"export {translator} --format compiled --fast --output {directory}")
    return directory


@pytest.fixture(scope="module")
def sources(corpus):
    return [french for french, _ in read_pairs(corpus / "test.tsv")][:24] + ["Il aime <b>le chat</b>, %s."]


@pytest.mark.parametrize("is_continuous", [False, True])
def test_compiled_model_beside_a_checkpoint_gives_the_bulk_translations(
    translator, compiled_translator, sources, is_continuous, monkeypatch
):
    monkeypatch.setattr(search_pool, "MIN_EMBED_DIM", 0 if is_continuous else 1 << 20)
    models = {"compiled": load(compiled_translator), "checkpoint": load(translator, "cpu", fast=True)}
    assert [model.supports_continuous_batching for model in models.values()] == [is_continuous] * 2
    expected = models["checkpoint"].translate(sources)
    with serve_models(models, workers=2) as client, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(post_translation, client, text, model=name) for text in sources for name in models]
        translations = [future.result().json()["translatedText"] for future in futures]
    assert translations[::2] == translations[1::2] == expected


def test_serving_a_compiled_model_imports_neither_torch_nor_fairseq(compiled_translator, sources):
    script = """
import sys
from server_support import post_translation, serve_models
from fairseq_plugin import load
with serve_models({"model": load(sys.argv[1])}) as client:
    print(post_translation(client, sys.argv[2:]).text)
assert sys.modules.keys().isdisjoint(["torch", "fairseq"])
"""
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", script, compiled_translator, *sources]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": search_path})
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["translatedText"] == load(compiled_translator).translate(sources)
