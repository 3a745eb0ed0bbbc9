"""The tuned defaults of fairseq-train, and the Hydra configs that repeat them."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq import options, tasks
from omegaconf import OmegaConf

import fairseq_plugin
from fairseq_plugin.training.defaults import get_common_training_defaults

HYDRA_CONFIG_PATHS = sorted(Path(fairseq_plugin.__file__).with_name("config").glob("*.yaml"))


def parse_flags(flags, arch="notes_transformer_tiny", data="data", task="notes_translation"):
    arguments = f"{data} --task {task} --arch {arch} --cpu {flags}"
    return options.parse_args_and_arch(options.get_training_parser(), arguments.split())


def test_minimal_command_gets_tuned_defaults():
    args = parse_flags("--max-epoch 5")
    assert (args.criterion, args.optimizer, args.lr_scheduler) == ("notes_cross_entropy", "notes_muon", "notes_linear")
    assert (args.label_smoothing, args.max_tokens, args.warmup_updates) == (0.1, 1200, -1)
    assert args.dropout < parse_flags("--max-epoch 60").dropout
    assert parse_flags("", "notes_transformer_big").optimizer == "notes_adamw"


@pytest.mark.parametrize("path", HYDRA_CONFIG_PATHS, ids=lambda path: path.stem)
def test_hydra_config_matches_command_line_defaults(path, tmp_path, monkeypatch):
    # The corpus size that each file's header states. The others omit the defaults that depend on it.
    token_count = {"language_modeling": 900_000, "word2vec": 10_000_000}.get(path.stem, 0)
    (tmp_path / "train.idx").touch()
    monkeypatch.setattr("fairseq_plugin.training.defaults.read_sentence_sizes", lambda _: np.array([token_count]))
    hydra_flags = {
        section_name if name == "_name" else name: value
        for section_name, section in OmegaConf.to_container(OmegaConf.load(str(path))).items()
        for name, value in section.items()
        if name not in ("user_dir", "data")
    }
    task_class = tasks.get_task(hydra_flags.pop("task"))
    arch, max_epoch = hydra_flags.pop("model"), hydra_flags.pop("max_epoch")
    user_flags = {"data": str(tmp_path), "arch": arch, "max_epoch": max_epoch, "cpu": True}

    defaults = get_common_training_defaults(user_flags) | task_class.get_training_defaults(user_flags)
    del defaults["distributed_backend"], defaults["ddp_backend"]  # these depend on the device
    for name in ("clip_norm", "consistency", "both_ways_epochs"):  # 0 unless a file sets them
        assert hydra_flags.pop(name, 0) == defaults.pop(name, 0), name
    assert hydra_flags == defaults


@pytest.mark.parametrize(
    ("flags", "million_tokens", "memory_gigabytes", "gpu_count", "expected_max_tokens"),
    [
        ("", 1, 80, 1, 8192),
        ("", 7, 80, 1, 16384),
        ("", 100, 80, 1, 32768),
        ("", 100, 24, 1, 8192),
        ("", 100, 80, 4, 8192),
        ("--update-freq 4", 100, 80, 1, 8192),
        ("--max-tokens 500", 100, 80, 1, 500),
    ],
)
def test_gpu_batch_size_depends_on_corpus_size_and_memory(
    monkeypatch, flags, million_tokens, memory_gigabytes, gpu_count, expected_max_tokens
):
    for module_name in ("defaults", "translation_defaults"):
        monkeypatch.setattr(f"fairseq_plugin.training.{module_name}.get_device_type", lambda _: "cuda")
    monkeypatch.setattr(
        "fairseq_plugin.training.translation_defaults.count_training_tokens", lambda _: [2e6 * million_tokens]
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: mock.Mock(total_memory=memory_gigabytes << 30))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert parse_flags(flags, "notes_transformer").max_tokens == expected_max_tokens


def test_translation_weight_decay_has_timescale_of_several_epochs(translation_data):
    def get_weight_decay(flags, data=translation_data):
        return parse_flags(flags, data=data).weight_decay

    dictionaries = [(translation_data / name).read_text("utf-8") for name in ("dict.fr.txt", "dict.en.txt")]
    token_count = sum(int(line.split()[1]) for text in dictionaries for line in text.splitlines()) / 2
    lr = 1 / (3.5 * token_count / 1200)
    # Approximate, because the dictionaries do not count </s>.
    assert get_weight_decay(f"--lr {lr}") == pytest.approx(1, rel=0.2)
    assert get_weight_decay(f"--lr {lr}", f"{translation_data}:{translation_data}") == pytest.approx(0.5, rel=0.2)
    assert get_weight_decay("--lr 0") == 1.2
    assert get_weight_decay(f"--lr {100 * lr}") == 0.15
    assert get_weight_decay("--batch-size 8") == 0.15
    assert get_weight_decay("--optimizer notes_adamw") == 0.01


def test_language_model_weight_decay_counts_every_data_directory(text_data):
    def get_weight_decay(directory_count):
        data = ":".join([str(text_data)] * directory_count)
        return parse_flags("--lr 1", "notes_lstm_lm", data, "notes_language_modeling").weight_decay

    assert 0 < get_weight_decay(1) < 0.5
    assert get_weight_decay(3) == pytest.approx(get_weight_decay(1) / 3, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "expected_consistency", "expected_dropout"),
    [
        ("--max-epoch 40", 1.5, 0.17),
        ("--max-epoch 20", 0, 0.17),
        ("--max-epoch 40 --consistency 0", 0, 0.24),
        ("--max-epoch 40 --max-tokens 4000", 0, 0.24),
        ("--max-epoch 40 --criterion label_smoothed_cross_entropy", 0, 0.24),
        ("--max-epoch 40 --patience 3", 0, 0.24),
    ],
)
def test_consistency_loss_is_default_for_long_run_on_small_corpus(
    translation_data, flags, expected_consistency, expected_dropout
):
    args = parse_flags(flags, data=translation_data)
    assert (args.consistency, args.dropout) == (expected_consistency, expected_dropout)


@pytest.mark.parametrize(
    ("flags", "expected_epochs"),
    [("--max-epoch 20", 8), ("--max-epoch 10", 0), ("--max-epoch 20 --patience 3", 0), ("--max-update 9000", 0)],
)
def test_both_ways_epochs_are_default_for_long_run_without_early_stopping(translation_data, flags, expected_epochs):
    assert parse_flags(flags, data=translation_data).both_ways_epochs == expected_epochs


def test_user_flags_override_defaults():
    args = parse_flags("--label-smoothing 0 --dropout 0.3 --lr 0.5 --warmup-updates 7 --weight-decay 0 --batch-size 4")
    assert (args.label_smoothing, args.dropout, args.weight_decay) == (0, 0.3, 0)
    assert (args.lr, args.warmup_updates) == ([0.5], 7)
    assert args.max_tokens is None
    args = parse_flags("--optimizer sgd --momentum 0.5 --lr-scheduler inverse_sqrt --criterion cross_entropy")
    assert (args.lr, args.momentum, args.warmup_updates, args.criterion) == ([0.25], 0.5, 4000, "cross_entropy")


def test_bf16_flag_selects_autocast_instead_of_tpu():
    args = parse_flags("--bf16")
    assert (args.precision, args.tpu, args.bf16) == ("bf16", False, False)
