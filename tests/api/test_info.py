"""`info`, as a method and as a command."""

import json
import pickle
import shutil
from pathlib import Path

import matplotlib.image
import pytest
import torch
from support import run_cli_expect_error, run_cli_ok

import fairseq_plugin
from fairseq_plugin import InputError
from fairseq_plugin.api import CheckpointInfo
from fairseq_plugin.visualization.learning_curve import draw_learning_curve

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "checkpoint/format_1"


def test_info_matches_fairseq_checkpoint_state(translator, translation_data):
    from fairseq import checkpoint_utils

    (network,), _ = checkpoint_utils.load_model_ensemble([str(translator)])
    state = torch.load(translator, weights_only=True)
    info = fairseq_plugin.load(translator).info()
    assert info["parameters"] == sum(parameter.numel() for parameter in network.parameters())
    assert (info["updates"], info["epoch"]) == (state["optimizer_history"][-1]["num_updates"], 8)
    assert (info["kind"], info["source_languages"], info["target_languages"]) == ("translator", ["fr"], ["en"])
    assert info["shape"]["encoder"].items() >= {"layers": 2, "embed_dim": 64, "ffn_embed_dim": 128}.items()
    assert (info["parent"], info["data"]["folder"], len(info["validations"])) == (None, str(translation_data), 8)
    assert info["validation"]["scores"]["loss"] == pytest.approx(state["extra_state"]["val_loss"], abs=1e-3)
    assert info["best_validation"]["scores"]["loss"] == pytest.approx(state["extra_state"]["best"], abs=1e-3)
    assert json.loads(run_cli_ok(f"info {translator} --json")) == info
    assert fairseq_plugin.load(translator, fast=True).info() == info
    assert info.keys() == CheckpointInfo.__required_keys__


def test_info_lists_parent_and_labels_of_fine_tuned_model(classifier, masked_lm):
    stdout = " ".join(run_cli_ok(f"info {classifier}").split())
    assert f"parent: {masked_lm} " in stdout and "labels: dated, negated, plain fact " in stdout


@pytest.mark.parametrize("path", sorted(FORMAT_1_DIRECTORY.glob("*.pt")), ids=lambda path: path.stem)
def test_info_without_training_history_uses_fairseq_state(path):
    state = torch.load(path, weights_only=True)
    stdout = " ".join(run_cli_ok(f"info {path}").split())
    assert f"updates: {state['optimizer_history'][-1]['num_updates']}," in stdout
    assert f"data: {state['cfg']['task']['data']} " in stdout and "parent" not in stdout
    assert f" {state['extra_state']['val_loss']:g} (update" in stdout


def test_info_accepts_nan_weights(translator, tmp_path):
    state = torch.load(translator, weights_only=True)
    state["model"]["encoder.embed_tokens.weight"].fill_(torch.nan)
    torch.save(state, tmp_path / "nan.pt")
    assert "from fr to en" in run_cli_ok(f"info {tmp_path}/nan.pt")


def test_info_survives_chdir_and_rejects_modified_file(translator, classifier, tmp_path, monkeypatch):
    shutil.copy(translator, tmp_path / "model.pt")
    monkeypatch.chdir(tmp_path)
    model = fairseq_plugin.load("model.pt")
    monkeypatch.undo()
    assert pickle.loads(pickle.dumps(model)).info()["kind"] == "translator"
    shutil.copy(classifier, tmp_path / "model.pt")
    with pytest.raises(InputError, match="was modified or deleted after it was loaded"):
        model.info()


def test_learning_curve_plots_each_metric_by_update():
    scores = [{"loss": 5.0, "fr-en:loss": 6.0, "nll_loss": 4.0}, {"loss": 3.0, "train_loss": 3.5, "bleu": 20.0}]
    validations = [{"update": 10, "scores": scores[0]}, {"update": 20, "scores": scores[1]}]
    figure = draw_learning_curve(validations, "$a$.pt")
    assert [{line.get_label(): line.get_xydata().tolist() for line in axes.lines} for axes in figure.axes] == [
        {"validation": [[10, 5], [20, 3]], "fr-en": [[10, 6]], "training": [[20, 3.5]]},
        {"validation": [[20, 20]]},
    ]


def test_learning_curve_overwrites_only_its_own_output(translator, tmp_path):
    curve_path = tmp_path / "curve.png"
    unrelated_path = tmp_path / "photo.png"
    fairseq_plugin.load(translator).info(output=curve_path)
    matplotlib.image.imsave(unrelated_path, matplotlib.image.imread(curve_path))
    assert "pass --overwrite" in run_cli_expect_error(f"info {translator} --output {curve_path}")
    assert "translator" in run_cli_ok(f"info {translator} --output {curve_path} --overwrite")
    assert "not an earlier output" in run_cli_expect_error(f"info {translator} --output {unrelated_path} --overwrite")
    assert "must end in .png" in run_cli_expect_error(f"info {translator} --output {tmp_path}/curve.pdf")
    assert "no validation history" in run_cli_expect_error(
        f"info {FORMAT_1_DIRECTORY}/translator.pt --output {tmp_path}/old.png"
    )
