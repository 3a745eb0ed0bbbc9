"""Resuming a run, and rejecting a --save-dir that belongs to another run."""

import random
import shutil
import subprocess

import pytest
import torch
from fairseq.trainer import Trainer
from support import (
    BIN_DIRECTORY,
    SMALL_ENCODER_FLAGS,
    TRANSLATION_FLAGS,
    USER_DIR_FLAG,
    load_checkpoint_weights,
    parse_validation_metric,
    run_training,
)

from fairseq_plugin import InputError
from fairseq_plugin.optim.optimizers import DeferredScaling


@pytest.fixture
def learning_rates(monkeypatch):
    """A list that receives the learning rate of each update."""
    recorded_rates = []
    original_step = DeferredScaling.step

    def record_and_step(optimizer, *args):
        recorded_rates.append(optimizer.get_lr())
        original_step(optimizer, *args)

    monkeypatch.setattr(DeferredScaling, "step", record_and_step)
    return recorded_rates


@pytest.fixture(scope="module")
def one_epoch_checkpoint(data_30_pairs, minimal_flags, train_once):
    return train_once("one-epoch", data_30_pairs, f"{minimal_flags} --max-epoch 1")


@pytest.fixture
def one_epoch_save_dir(one_epoch_checkpoint, tmp_path):
    """A private copy of the --save-dir of a run that has finished its first epoch."""
    return shutil.copytree(one_epoch_checkpoint.parent, tmp_path / "one-epoch")


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def test_translation_resume_is_bit_exact(data_120_pairs, assert_resume_is_bit_exact):
    flags = f"{TRANSLATION_FLAGS} --dropout 0.2 --max-tokens 200 --max-update 14 --save-interval-updates 6"
    assert "epoch 002" in assert_resume_is_bit_exact(data_120_pairs, flags, "checkpoint_1_6.pt")


def test_masked_lm_resume_is_bit_exact(text_data, assert_resume_is_bit_exact):
    flags = f"--task notes_masked_lm --arch notes_bert_small {SMALL_ENCODER_FLAGS} --dropout 0.2 --max-tokens 1500"
    flags += " --max-update 20 --save-interval-updates 10"
    assert "epoch 002" in assert_resume_is_bit_exact(text_data, flags, "checkpoint_1_10.pt")


@pytest.mark.parametrize("seed", range(12))
def test_learning_rate_stays_positive_across_random_resumes(
    data_30_pairs, data_120_pairs, minimal_flags, learning_rates, tmp_path, monkeypatch, seed
):
    rng = random.Random(seed)
    data_choices = [
        data_30_pairs,
        data_120_pairs,
        f"{data_30_pairs}:{data_120_pairs}",
        f"{data_120_pairs}:{data_30_pairs}",
    ]
    upstream_step = Trainer.train_step
    for attempt_index in range(3):
        max_epoch = rng.randint(1, 2) + attempt_index
        max_update = rng.randint(3, 12) + 6 * attempt_index
        flags = [
            minimal_flags,
            rng.choice([f"--max-epoch {max_epoch}", f"--max-update {max_update}"]),
            f"--max-tokens {rng.choice([100, 300, 900])}",
            f"--update-freq {rng.choice(['1', '3', '2,1'])}",
            rng.choice(["", "", "--reset-dataloader"]),
            "--save-interval-updates 2 --disable-validation",
        ]
        interrupt_index = rng.choice([3, 5, None]) if attempt_index < 2 else None

        def step_or_interrupt(trainer, samples, interrupt_index=interrupt_index):
            if len(learning_rates) == interrupt_index:
                raise KeyboardInterrupt
            return upstream_step(trainer, samples)

        monkeypatch.setattr(Trainer, "train_step", step_or_interrupt)
        learning_rates.clear()
        try:
            output = run_training(rng.choice(data_choices), tmp_path, " ".join(flags))
        except KeyboardInterrupt:
            pass
        except InputError as error:
            assert "has already reached" in str(error)
            assert not learning_rates
        else:
            if learning_rates:
                assert learning_rates[-1] <= min(learning_rates[len(learning_rates) // 2 :]) * 1.01
            else:
                assert "has reached" in output
        assert all(lr > 0 for lr in learning_rates)


def test_resume_restores_defaults_and_applies_new_flags(data_30_pairs, minimal_flags, one_epoch_save_dir):
    initial_cfg = load_checkpoint(one_epoch_save_dir / "checkpoint_last.pt")["cfg"]
    new_flags = "--max-epoch 40 --max-update 3 --max-tokens 100 --weight-decay 0.3"
    run_training(data_30_pairs, one_epoch_save_dir, f"{minimal_flags} {new_flags}")
    state = load_checkpoint(one_epoch_save_dir / "checkpoint_last.pt")
    assert state["cfg"]["optimizer"]["_name"] == initial_cfg["optimizer"]["_name"] == "notes_muon"
    assert state["cfg"]["model"]["dropout"] == initial_cfg["model"]["dropout"]
    assert state["cfg"]["optimization"]["lr"] == initial_cfg["optimization"]["lr"]
    assert {group["weight_decay"] for group in state["last_optimizer_state"]["param_groups"]} == {0, 0.3}
    with pytest.raises(InputError, match="trained with --optimizer notes_muon.*--reset-optimizer"):
        run_training(data_30_pairs, one_epoch_save_dir, f"{minimal_flags} --max-epoch 50 --optimizer notes_adamw")


def test_resume_restores_early_stopping_state(data_30_pairs, minimal_flags, tmp_path):
    def train_until(max_epoch):
        return run_training(data_30_pairs, tmp_path, f"{minimal_flags} --lr 0 --patience 3 --max-epoch {max_epoch}")

    assert len(parse_validation_metric(train_until(3), "loss")) == 3
    assert len(parse_validation_metric(train_until(9), "loss")) == 1
    assert "has reached --patience 3" in train_until(9)


@pytest.mark.parametrize("flag", ["--eval-bleu", "--best-checkpoint-metric bleu"])
def test_changed_metric_resets_best_score(data_30_pairs, minimal_flags, one_epoch_save_dir, flag):
    output = run_training(data_30_pairs, one_epoch_save_dir, f"{minimal_flags} --max-epoch 2 {flag}")
    (bleu,) = parse_validation_metric(output, "bleu")
    extra_state = load_checkpoint(one_epoch_save_dir / "checkpoint_best.pt")["extra_state"]
    assert extra_state["best"] == bleu < 5
    assert extra_state["train_iterator"]["epoch"] == 3


def test_save_dir_of_another_run_is_rejected(data_30_pairs, minimal_flags, translator, one_epoch_save_dir, tmp_path):
    init_flags = "--task notes_translation --arch notes_transformer_tiny --init-from"
    fine_tuned_save_dir = tmp_path / "fine-tuned"
    run_training(data_30_pairs, fine_tuned_save_dir, f"{init_flags} {translator} --max-update 1")
    expected_weights = load_checkpoint_weights(one_epoch_save_dir / "checkpoint_last.pt")
    for save_dir, flags in (
        (one_epoch_save_dir, f"{init_flags} {translator}"),
        (one_epoch_save_dir, f"{minimal_flags} --finetune-from-model {translator}"),
        (one_epoch_save_dir, "--task notes_translation --arch notes_lstm"),
        (fine_tuned_save_dir, f"{init_flags} {fine_tuned_save_dir}/checkpoint_best.pt"),
    ):
        with pytest.raises(InputError, match="Use another --save-dir"):
            run_training(data_30_pairs, save_dir, f"{flags} --max-update 2")
    torch.testing.assert_close(load_checkpoint_weights(one_epoch_save_dir / "checkpoint_last.pt"), expected_weights)

    # The parent is identified by its weights, and not by its path.
    parent_copy = shutil.copy(translator, tmp_path / "copy.pt")
    output = run_training(data_30_pairs, fine_tuned_save_dir, f"{init_flags} {parent_copy} --max-update 2")
    assert "Loaded checkpoint" in output


def test_save_dir_is_locked_while_process_runs(data_30_pairs, minimal_flags, tmp_path):
    flags = f"{minimal_flags} --max-update 5000 --no-epoch-checkpoints"
    command = f"{BIN_DIRECTORY}/fairseq-train {data_30_pairs} {USER_DIR_FLAG} {flags} --save-dir {tmp_path}"
    with subprocess.Popen(command.split(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            next(line for line in process.stdout if line.startswith(b"Training:"))
            with pytest.raises(InputError, match="is locked by another training process"):
                run_training(data_30_pairs, tmp_path, f"{minimal_flags} --max-update 1")
        finally:
            process.kill()
    output = run_training(data_30_pairs, tmp_path, f"{minimal_flags} --max-update 1 --reset-optimizer")
    assert parse_validation_metric(output, "loss")
