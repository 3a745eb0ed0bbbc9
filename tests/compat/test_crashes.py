"""Checkpoints stay intact when a real fairseq-train process is killed, or fails to write."""

import resource
import shutil
import signal
import subprocess

import pytest
from support import BIN_DIRECTORY, TRANSLATION_FLAGS, USER_DIR_FLAG

import fairseq_plugin


def start_training(data, save_dir, max_file_bytes=None):
    def configure_child():
        # A shell starts a background job with SIGINT ignored, and the child would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    command = (
        f"{BIN_DIRECTORY}/fairseq-train {data} {USER_DIR_FLAG} {TRANSLATION_FLAGS} --max-tokens 100 --max-epoch 9 "
        f"--log-format simple --disable-validation --save-interval-updates 1 --keep-interval-updates 1 "
        f"--save-dir {save_dir}"
    )
    return subprocess.Popen(
        command.split(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=configure_child
    )


def stop_during_second_save(data, save_dir, stop_signal):
    """Sends `stop_signal` as fairseq starts to copy a saved checkpoint. Returns the exit code and standard error."""
    process = start_training(data, save_dir)
    save_lines = (line for line in process.stdout if "Finished saving" in line)
    for _ in range(2):
        next(save_lines)
    process.send_signal(stop_signal)
    _, stderr = process.communicate()
    return process.returncode, stderr


def assert_checkpoints_load(save_dir):
    paths = list(save_dir.glob("*.pt"))
    assert save_dir / "checkpoint_last.pt" in paths
    assert all(fairseq_plugin.load(path).network for path in paths)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def interrupted_run(translation_data, tmp_path_factory):
    """The --save-dir, exit code and standard error of a run that got SIGINT."""
    save_dir = tmp_path_factory.mktemp("interrupted")
    return save_dir, *stop_during_second_save(translation_data, save_dir, signal.SIGINT)


def test_sigkill_during_save_leaves_valid_checkpoints(translation_data, tmp_path):
    exit_code, stderr = stop_during_second_save(translation_data, tmp_path, signal.SIGKILL)
    assert exit_code == -signal.SIGKILL
    assert "Traceback" not in stderr
    assert_checkpoints_load(tmp_path)


def test_sigint_during_save_leaves_valid_checkpoints(interrupted_run):
    save_dir, exit_code, stderr = interrupted_run
    assert exit_code == -signal.SIGINT
    assert "Traceback" not in stderr
    assert_checkpoints_load(save_dir)


def test_failed_write_is_reported_and_preserves_checkpoints(translation_data, interrupted_run, tmp_path):
    save_dir = shutil.copytree(interrupted_run[0], tmp_path / "checkpoints")
    expected_files = read_files(save_dir)
    process = start_training(translation_data, save_dir, max_file_bytes=500_000)
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "Traceback" not in stderr
    assert f"File too large: '{save_dir}/checkpoint" in stderr
    assert read_files(save_dir) == expected_files
