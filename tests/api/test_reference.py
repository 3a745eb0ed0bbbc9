"""The API reference, docs/api.md, against the code."""

import inspect
import re
from pathlib import Path

import pytest

from fairseq_plugin import api
from fairseq_plugin.api.model import TASK_METHODS

REPOSITORY_ROOT = Path(__file__).parents[2]
REFERENCE_TEXT = (REPOSITORY_ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_api_reference_examples_run(
    translator, classifier, masked_lm, get_language_model, corpus, tmp_path, monkeypatch
):
    paths = {
        "model.pt": translator,
        "other.pt": translator,
        "classifier.pt": classifier,
        "tagger.pt": REPOSITORY_ROOT / "tests/checkpoint/format_3/tagger.pt",
        "bert.pt": masked_lm,
        "lm.pt": get_language_model("notes_ngram"),
        "test.tsv": corpus / "test.tsv",
    }
    for name, path in paths.items():
        (tmp_path / name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", REFERENCE_TEXT, re.DOTALL):
        exec(example, namespace)
    assert namespace["shapes"], "the example's forward hook was not called"


@pytest.mark.parametrize("class_name", [name for name in api.__all__ if name.endswith("Model")])
def test_api_reference_names_every_keyword(class_name):
    model_class = getattr(api, class_name)
    for name in (*TASK_METHODS, "embed", "similar", "attention", "info"):
        if method := getattr(model_class, name, None):
            for keyword in inspect.signature(method).parameters.keys() - {"self"}:
                assert re.search(rf"`{keyword}`|\b{keyword}=", REFERENCE_TEXT), f"{name}({keyword}=) is undocumented"
