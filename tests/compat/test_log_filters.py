"""The log records and warnings that are hidden from the output of fairseq's commands."""

import subprocess

import pytest
from support import BIN_DIRECTORY, USER_DIR_FLAG, run_fairseq

CONFIG_DUMP_MARKER = "'no_progress_bar'"


@pytest.mark.parametrize("command", ["generate", "validate"])
def test_config_is_logged_only_with_log_format(translation_data, translator, command):
    arguments = f"{translation_data} --task notes_translation --path {translator}"
    assert CONFIG_DUMP_MARKER not in run_fairseq(command, arguments)
    assert CONFIG_DUMP_MARKER in run_fairseq(command, f"{arguments} --log-format simple")


def test_fairseq_generate_prints_no_warning(translation_data, translator):
    arguments = f"{translation_data} {USER_DIR_FLAG} --task notes_translation --path {translator} --quiet"
    command = f"{BIN_DIRECTORY}/fairseq-generate {arguments}"
    output = subprocess.check_output(command.split(), stderr=subprocess.STDOUT, text=True)
    assert "BLEU" in output
    assert "Warning" not in output
