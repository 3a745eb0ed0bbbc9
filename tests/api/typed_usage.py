"""User code that mypy checks, and nothing runs. Each `type: ignore` marks a mistake that mypy must report."""

from pathlib import Path
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import fairseq_plugin
from fairseq_plugin.api import (
    CausalLanguageModel,
    ClassificationModel,
    EvaluationReport,
    LineAttention,
    LoadedModel,
    RegressionModel,
    Score,
    TranslationModel,
    TranslationResult,
)


def check_translation_types(path: Path, lines: list[str]) -> None:
    assert_type(fairseq_plugin.load(path).translate("x"), str)
    model = fairseq_plugin.load("model.pt", "cpu", fast=True, backend="eager")
    assert_type(model, LoadedModel)
    assert_type(model.translate(lines, beam=1, progress=True, glossary={"chat": "cat"}), list[str])
    assert_type(model.translate(iter(lines), target_lang="de"), list[str])
    assert_type(model.translate("x", json=True, nbest=3), TranslationResult)
    assert_type(model.translate(lines, json=True)[0]["alignment"][0]["source_span"], list[int])
    assert_type(model.score(("x", "y"), target_lang="de"), Score)
    assert_type(model.score([("x", "y")])[0].tokens, int)


def check_encoder_and_language_model_types(model: LoadedModel, lines: list[str]) -> None:
    assert_type(model.classify(lines), list[Any])
    assert_type(model.probabilities("x"), dict[str, float])
    assert_type(model.tag("x"), list[str])
    assert_type(model.tag(lines), list[list[str]])
    assert_type(model.tag("x", json=True)["entities"][0]["start"], int)
    assert_type(model.fill_mask("<mask>"), str)
    assert_type(model.score(lines), list[Score])
    assert_type(model.next_word("x", top=3), list[tuple[str, float]])


def check_common_method_types(model: LoadedModel, lines: list[str]) -> None:
    assert_type(model.embed("x"), NDArray[np.float32])
    assert_type(model.embed(lines, words=True), list[NDArray[np.float32]])
    assert_type(model.similar(lines), list[list[tuple[str, float]]])
    assert_type(model.attention("x", target_lang="de"), LineAttention)
    assert_type(model.info()["parameters"], int)
    assert_type(model.evaluate("test.tsv", beam=1)["bleu"], float)
    assert_type(model.evaluate("test.tsv", compare="other.pt", label_column=2), list[EvaluationReport])
    assert_type(model.evaluate(["a.tsv", "b.tsv"], compare=[model, "other.pt"]), list[EvaluationReport])


def check_annotation_narrows_the_class(path: str) -> None:
    classifier: ClassificationModel = fairseq_plugin.load(path)
    regressor: RegressionModel = fairseq_plugin.load(path)
    language_model: CausalLanguageModel = fairseq_plugin.load(path)
    assert_type(classifier.classify("x"), str)
    assert_type(regressor.classify(["x"]), list[float])
    assert_type(language_model.score(("x", "y")), list[Score])


def check_mistakes_are_reported(model: LoadedModel, translator: TranslationModel) -> None:
    fairseq_plugin.load("model.pt", backend="jit")  # type: ignore[arg-type]
    model.tranlsate("x")  # type: ignore[attr-defined]
    model.translate("x", beams=5)  # type: ignore[call-overload]
    model.translate("x", precision="fp16")  # type: ignore[call-overload]
    model.evaluate("test.tsv")["blue"]  # type: ignore[typeddict-item]
    translator.classify("x")  # type: ignore[attr-defined]
