"""The `fairseq-plugin` command: imports, output format, errors and pipes."""

import subprocess
import sys

import pytest
from support import BIN_DIRECTORY, run_cli_expect_error, run_cli_ok

from fairseq_plugin.pipelines import lines as pipeline_lines


def list_imported_modules(arguments):
    code = (
        f"import sys\nfrom fairseq_plugin.cli import main\ntry: main({arguments.split()})\nfinally: print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], input="", capture_output=True, text=True, check=True)
    return set(result.stdout.splitlines()[-1].split())


def test_help_does_not_import_torch_nor_translate_fairseq(translator):
    assert "torch" not in list_imported_modules("--help")
    assert {"torch", "fairseq"} & list_imported_modules(f"translate {translator}") == {"torch"}


def test_one_output_line_per_input_line_across_chunks(translator, monkeypatch):
    monkeypatch.setattr("fairseq_plugin.pipelines.processes.get_parallel_chunk_size", lambda: 2)
    text = "\r\nIl aime le chat.\r\n  \r\nIl </s> aime <pad> le chat.\r\nElle est contente.".encode("utf-16")
    lines = run_cli_ok(f"translate {translator}", text).split("\n")
    assert lines[:3] + lines[4:] == ["", "He likes the cat.", "", "She is happy.", ""] and lines[3]


def test_max_positions_error_has_line_number(masked_lm, monkeypatch):
    monkeypatch.setattr(pipeline_lines, "LINE_CHUNK_SIZE", 2)
    message = run_cli_expect_error(f"fill-mask {masked_lm}", "a\nb\n\n" + "cat " * 600)
    assert "standard input, line 4: 602 tokens exceed the model's maximum of 512" in message


def test_extra_output_fields_are_tab_separated(classifier):
    label, probability = run_cli_ok(f"classify {classifier} --probability", "I am not a baker.").split("\t")
    assert label == "negated" and 0.5 < float(probability) <= 1
    words, blank_line = run_cli_ok(f"embed {classifier} --words", "I am here\n\n").splitlines()
    assert [len(word.split()) for word in words.split("\t")] == [64] * 3 and blank_line == ""


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("classify {}", "is a translator, which does not support classify"),
        ("translate {} --input absent.fr", "cannot read absent.fr"),
        ("translate {} --beam 0", "--beam must be 1 or more"),
        ("translate {} --batch-size 0", "--batch-size must be 1 or more"),
        ("translate {} --device abacus", "abacus"),
    ],
)
def test_invalid_argument_prints_one_error(translator, command, message):
    assert message in run_cli_expect_error(command.format(translator), "Il aime le chat.")


def test_piped_lines_are_processed_at_once_and_broken_pipe_exits_silently(translator):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([BIN_DIRECTORY / "fairseq-plugin", "translate", translator], bufsize=0, **pipes) as process:
        for input_line, expected in ((b"7\n", b"7\n"), (b"Il aime le chat.\n", b"He likes the cat.\n")):
            process.stdin.write(input_line)
            assert process.stdout.readline() == expected
        process.stdout.close()
        process.stdin.write(b"Elle est contente.\n")
        assert process.stderr.read() == b""
    assert process.returncode == 141
