"""Distributing lines over forked processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from server_support import wait_until
from support import read_pairs, run_cli_ok

import fairseq_plugin
from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.backends.cpu.runtime.program import Workspace
from fairseq_plugin.pipelines import processes
from fairseq_plugin.pipelines.processes import map_across_processes
from fairseq_plugin.utils.errors import LineError, emit_warning

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks"),
    pytest.mark.filterwarnings("ignore:This process:DeprecationWarning"),
]
LINES = ["", *(f"line {number}" + "!" * (number % 7) for number in range(99))]


@pytest.fixture(autouse=True)
def mock_fork(monkeypatch):
    """Four workers, and shards so small that each worker gets several."""
    monkeypatch.setattr(processes, "_get_worker_count", lambda: 4)
    monkeypatch.setattr(processes, "MIN_LINES_PER_WORKER", 4)
    monkeypatch.setattr(processes, "LINES_PER_SHARD", 10)
    with mock.patch.object(os, "fork", wraps=os.fork) as mock_fork:
        yield mock_fork


def attach_pid(lines, batch_options):
    return [(line, os.getpid()) for line in lines]


def test_results_are_ordered_and_workers_exit():
    progress_fractions = []
    lines, pids = zip(
        *map_across_processes(attach_pid, LINES, BatchOptions(None, progress_fractions.append)), strict=True
    )
    assert list(lines) == LINES and len(set(pids)) == 5 and sum(progress_fractions) == pytest.approx(1)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in set(pids) - {os.getpid()})


@pytest.mark.parametrize("lines", [[], LINES[:10], [""] * 100, [*LINES, "long " * 999]])
def test_short_or_unbalanced_job_is_not_forked(mock_fork, lines):
    assert [
        line for line, _ in map_across_processes(attach_pid, lines, BatchOptions())
    ] == lines and not mock_fork.called


def test_worker_warnings_and_first_line_error_propagate():
    def process_batch(lines, batch_options):
        for line_number, line in enumerate(lines, 1):
            if line in (LINES[20], LINES[40]):
                emit_warning(line)
            if line in (LINES[60], LINES[70]):
                raise LineError(line_number, "invalid")
        return lines

    with pytest.warns(UserWarning, match="line") as caught_warnings, pytest.raises(LineError, match="line 61: invalid"):
        map_across_processes(process_batch, LINES, BatchOptions())
    assert [str(warning.message) for warning in caught_warnings if warning.category is UserWarning] == [
        LINES[20],
        LINES[40],
    ]


def test_killed_worker_raises():
    def process_batch(lines, batch_options):
        if LINES[50] in lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return lines

    with pytest.raises(OSError, match="was killed"):
        map_across_processes(process_batch, LINES, BatchOptions())


def test_workers_exit_when_parent_is_killed():
    program = """
import os, time
from fairseq_plugin.pipelines import processes
processes._get_worker_count = lambda: 4
parent_pid = os.getpid()
def process_batch(lines, batch_options):
    if os.getpid() != parent_pid:
        time.sleep(1)
        if os.getppid() == parent_pid:
            os.kill(parent_pid, 9)
    return [line * 999 for line in lines]  # more than a pipe holds
processes.map_across_processes(process_batch, ["word"] * 9000, processes.BatchOptions())
"""
    # This returns only once every process has closed its standard output.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).returncode == -9


def test_worker_ignores_sigint_when_forked_from_any_thread():
    parent_pid = os.getpid()

    def process_batch(lines, batch_options):
        if os.getpid() != parent_pid:
            signal.raise_signal(signal.SIGINT)
        return lines

    assert map_across_processes(process_batch, LINES, BatchOptions()) == LINES
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(map_across_processes, process_batch, LINES, BatchOptions()).result() == LINES


def test_sigint_during_fork_raises_once_in_parent_and_leaves_no_worker():
    program = """
import os, signal, threading, time
from fairseq_plugin.pipelines import processes
processes._get_worker_count = lambda: 4
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=time.sleep, args=[60], daemon=True).start()  # a thread that can receive the signal
def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.02)
os.register_at_fork(before=interrupt, after_in_parent=interrupt, after_in_child=interrupt)
try:
    processes.map_across_processes(lambda lines, _: lines, ["word"] * 9000, processes.BatchOptions())
except KeyboardInterrupt:
    try:
        os.wait()
    except ChildProcessError:
        print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("interrupted True\n", "")


@pytest.mark.parametrize("fast", [False, True])
def test_forked_translations_match_single_process(translator, corpus, mock_fork, fast, monkeypatch):
    monkeypatch.setattr("fairseq_plugin.api.translation.MIN_COST_TO_COMPILE", 0)
    lines = [
        template.format(french)
        for french, _ in read_pairs(corpus / "test.tsv")[:12]
        for template in ("{}", "<b>{}</b> %s", "")
    ]
    model = fairseq_plugin.load(translator, "cpu", fast)
    expected = model.translate(lines)
    assert not mock_fork.called
    assert [result["translation"] for result in model.translate(lines, json=True, may_fork=True)] == expected
    flags = "--device cpu --fast" if fast else "--device cpu"
    assert run_cli_ok(f"translate {translator} {flags}", "\n".join([*lines, ""])).splitlines() == expected
    assert mock_fork.call_count == 8


def test_parent_calls_run_in_the_parent_while_other_workers_process_text(tmp_path):
    def search_lines(lines):
        if LINES[2] in lines:  # the first shard's call ends only once the other workers have prepared theirs
            wait_until(lambda: len(list(tmp_path.iterdir())) == 5)
        return attach_pid(lines, None)

    def process_batch(lines, batch_options):
        (tmp_path / str(os.getpid())).touch()
        return [(*result, os.getpid()) for result in search_in_parent(lines=lines)]

    parent_calls = processes.ParentCalls()
    search_in_parent = parent_calls.create_proxy(search_lines)
    results = map_across_processes(process_batch, LINES, BatchOptions(), parent_calls)
    lines, search_pids, text_pids = zip(*results, strict=True)
    assert list(lines) == LINES and set(search_pids) == {os.getpid()} and len(set(text_pids)) == 5


def test_error_in_a_parent_call_propagates_and_ends_the_workers():
    pids = set()

    def search_lines(lines, pid):
        pids.add(pid)
        if LINES[50] in lines:
            raise OSError("out of memory")
        return lines

    parent_calls = processes.ParentCalls()
    search_in_parent = parent_calls.create_proxy(search_lines)
    with pytest.raises(OSError, match="out of memory"):
        map_across_processes(lambda lines, _: search_in_parent(lines, os.getpid()), LINES, BatchOptions(), parent_calls)
    assert len(pids) > 1 and not any(os.path.exists(f"/proc/{pid}") for pid in pids - {os.getpid()})


@pytest.mark.parametrize("options", [{}, {"json": True, "nbest": 2}])
def test_gpu_text_workers_match_single_process(translator, corpus, mock_fork, options, monkeypatch):
    """The int8 CPU backend stands in for a GPU: it releases the GIL, and its results do not depend on the batch."""
    lines = [
        template.format(french)
        for french, _ in read_pairs(corpus / "test.tsv")[:16]
        for template in ("{}", "<b>{}</b> %s", "")
    ]
    model = fairseq_plugin.load(translator, "cpu", fast=True)
    expected = model.translate(lines, **options)
    pipeline, parent_pid = model._get_pipeline(fast=True), os.getpid()
    run_workspace = Workspace.run

    def run_in_parent(workspace, x):
        assert os.getpid() == parent_pid
        return run_workspace(workspace, x)

    monkeypatch.setattr(Workspace, "run", run_in_parent)
    monkeypatch.setattr(model, "_get_pipeline", lambda *_, **__: pipeline)
    monkeypatch.setattr(model, "device", mock.Mock(type="cuda"))
    assert model.translate(lines, may_fork=True, **options) == expected
    assert mock_fork.call_count == 4
    assert model.translate([], may_fork=True) == []
