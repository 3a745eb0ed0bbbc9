"""The console output of a training run, and the training history in its checkpoints."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from support import (
    BIN_DIRECTORY,
    TRANSLATION_FLAGS,
    USER_DIR_FLAG,
    parse_validation_metric,
    run_cli_ok,
    run_fairseq,
    run_training,
)

from fairseq_plugin.checkpoint.files import read_checkpoint

CONFIG_DUMP_MARKER = "'_name': None"


def run_in_terminal(command):
    """Runs `command` in a pseudo-terminal, and returns everything that it wrote."""
    reader_fd, writer_fd = pty.openpty()
    process = subprocess.Popen(command.split(), stdout=writer_fd, stderr=writer_fd)
    os.close(writer_fd)
    output = b""
    with contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as EIO
        while chunk := os.read(reader_fd, 1 << 16):
            output += chunk
    os.close(reader_fd)
    assert process.wait() == 0, output
    return output.decode()


def test_terminal_shows_summary_remaining_time_validations_and_next_command(translation_data, tmp_path):
    flags = f"{TRANSLATION_FLAGS} {USER_DIR_FLAG} --max-epoch 2 --max-tokens 600"
    output = run_in_terminal(
        f"{BIN_DIRECTORY}/fairseq-train {translation_data} {flags} --save-dir {tmp_path} --log-file {tmp_path}/log"
    )
    visible_lines = [line.split("\r")[-1] for line in output.split("\r\n")]
    assert len(visible_lines) < 20
    assert not re.search("INFO|Warning|_name", output)
    assert visible_lines[0].startswith("Model:    notes_transformer_tiny, 2 encoder layers of width 64")
    assert re.search(r"epoch \d of 2, update \d+, \d\d:\d\d left", output)

    log = (tmp_path / "log").read_text()
    losses = re.findall(r"^epoch \d, update \d+: loss ([\d.]+)", "\n".join(visible_lines), re.MULTILINE)
    assert len(losses) == 2
    assert list(map(float, losses)) == list(dict.fromkeys(parse_validation_metric(log, "loss")))
    assert CONFIG_DUMP_MARKER in log

    source, translation = (line.split(": ")[1] for line in visible_lines[-7:-5])
    next_arguments = f"translate {tmp_path}/checkpoint_best.pt"
    assert visible_lines[-2] == f"Next: fairseq-plugin {next_arguments}"
    assert run_cli_ok(f"{next_arguments} --beam 1 --as-is", source) == f"{translation}\n"


def test_pipe_retains_metric_lines_and_log_format_disables_filtering(text_data, tmp_path):
    flags = "--task notes_language_modeling --arch notes_rnn_lm --decoder-embed-dim 8 --max-update 2"
    filtered_output = run_fairseq("train", f"{text_data} {flags} --save-dir {tmp_path}/filtered")
    full_output = run_training(text_data, tmp_path / "full", flags)
    assert parse_validation_metric(filtered_output, "loss") == parse_validation_metric(full_output, "loss") != []
    assert CONFIG_DUMP_MARKER not in filtered_output
    assert "Next: fairseq-plugin next-word" in filtered_output
    assert CONFIG_DUMP_MARKER in full_output
    assert "Next:" not in full_output


def test_training_history_records_every_validation_across_resume(data_30_pairs, translator, tmp_path):
    flags = f"{TRANSLATION_FLAGS} --init-from {translator}"
    output = "".join(run_training(data_30_pairs, tmp_path, f"{flags} --max-epoch {max_epoch}") for max_epoch in (1, 2))
    history = read_checkpoint(tmp_path / "checkpoint_last.pt").metadata.training_history
    assert [entry["scores"]["loss"] for entry in history["validations"]] == parse_validation_metric(output, "loss")
    assert [entry["epoch"] for entry in history["validations"]] == [1, 2]
    assert history["parent"] == str(translator)


def test_tensorboard_log_contains_validation_loss(data_120_pairs, minimal_flags, tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = f"{minimal_flags} --max-tokens 200 --max-update 2 --tensorboard-logdir {tmp_path}/tensorboard"
    output = run_training(data_120_pairs, tmp_path, flags)
    (event,) = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard/valid")).Reload().Scalars("loss")
    assert [event.value] == pytest.approx(parse_validation_metric(output, "loss"))
