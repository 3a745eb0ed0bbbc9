"""The patches of fairseq's training loop."""

import pytest
from fairseq import options
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from fairseq_cli import train
from omegaconf import OmegaConf
from support import run_training

from fairseq_plugin import InputError
from fairseq_plugin.training import hooks
from fairseq_plugin.training.early_stopping import resolve_metric_direction

PATCHED_ATTRIBUTES = {
    train: "train validate_and_save get_valid_stats should_stop_early",
    Trainer: "train_step begin_valid_epoch save_checkpoint _log_oom _local_cumulative_training_time "
    "_reduce_and_log_stats",
    EpochBatchIterator: "state_dict load_state_dict",
}


@pytest.mark.parametrize(
    ("owner", "name"), [(owner, name) for owner, names in PATCHED_ATTRIBUTES.items() for name in names.split()]
)
def test_missing_patched_attribute_is_named_at_startup(monkeypatch, owner, name):
    for definer in getattr(owner, "__mro__", [owner]):
        if name in vars(definer):
            monkeypatch.delattr(definer, name)
    with (
        pytest.raises(InputError, match=rf"{owner.__name__}\.{name} is missing.*fairseq 0\.12\.2"),
        hooks.wrap_main(cfg=None, main=train.main, interactive_main=None),
    ):
        pass


def test_missing_trainer_instance_attribute_is_named_before_first_update(
    data_30_pairs, minimal_flags, tmp_path, monkeypatch
):
    upstream_init = Trainer.__init__

    def init_without_attribute(trainer, *args):
        upstream_init(trainer, *args)
        del trainer._cumulative_training_time

    monkeypatch.setattr(Trainer, "__init__", init_without_attribute)
    with pytest.raises(InputError, match=r"Trainer\._cumulative_training_time is missing"):
        run_training(data_30_pairs, tmp_path, f"{minimal_flags} --max-update 1")
    assert not list(tmp_path.glob("*.pt"))


def test_missing_ordered_indices_is_named():
    with pytest.raises(InputError, match=r"list\.ordered_indices is missing"):
        hooks.restrict_to_shard([1, 2, 3], shard_id=0, shard_count=2)


def test_train_functions_are_restored_after_failed_run(data_30_pairs, minimal_flags, tmp_path):
    upstream_functions = {name: getattr(train, name) for name in hooks.TRAIN_FUNCTION_HOOKS}
    with pytest.raises(InputError, match="training diverged"):
        run_training(data_30_pairs, tmp_path, f"{minimal_flags} --max-update 9 --lr 1e30")
    assert upstream_functions == {name: getattr(train, name) for name in hooks.TRAIN_FUNCTION_HOOKS}


@pytest.mark.parametrize(
    ("build_parser", "expected_command"),
    [
        (options.get_training_parser, "train"),
        (options.get_generation_parser, "generate"),
        (options.get_interactive_generation_parser, "interactive"),
        (options.get_eval_lm_parser, "eval-lm"),
        (options.get_validation_parser, "validate"),
    ],
)
def test_command_is_detected_from_parser(build_parser, expected_command):
    assert hooks.detect_parser_command(build_parser()) == expected_command


@pytest.mark.parametrize("metric_flag", ["", "--best-checkpoint-metric nll_loss", "--best-checkpoint-metric ppl"])
def test_maximizing_a_loss_is_an_error(data_30_pairs, minimal_flags, tmp_path, metric_flag):
    flags = f"{minimal_flags} --max-epoch 2 --maximize-best-checkpoint-metric {metric_flag}"
    with pytest.raises(InputError, match="--maximize-best-checkpoint-metric would select the worst checkpoint"):
        run_training(data_30_pairs, tmp_path, flags)
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.parametrize(
    ("metric", "flag_value", "expected"),
    [("accuracy", False, True), ("loss", False, False), ("custom", True, True), ("custom", False, False)],
)
def test_metric_direction_is_resolved_in_a_hydra_config(metric, flag_value, expected):
    checkpoint_cfg = {"best_checkpoint_metric": metric, "maximize_best_checkpoint_metric": flag_value}
    cfg = OmegaConf.create({"checkpoint": checkpoint_cfg})
    resolve_metric_direction(cfg)
    assert cfg.checkpoint.maximize_best_checkpoint_metric == expected
