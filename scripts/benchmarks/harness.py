"""Times whole commands against each other. Their runs are interleaved, so that machine drift affects all equally."""

import json
import os
import re
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMED_JOB_SCRIPT = Path(__file__).with_name("timed_job.py")
USER_DIR_FLAG = "--user-dir fairseq_plugin"
ADAM_FLAGS = "--optimizer adam --adam-betas (0.9,0.98)"


@dataclass
class RunResult:
    seconds: float
    peak_mb: float
    output: str  # stdout and stderr


type Launcher = Callable[[list[str], int], int]  # (argv, output file descriptor) -> process id
type Metric = Callable[[RunResult], float]


def quote_path(path: str | Path) -> str:
    return shlex.quote(str(path))


def spawn_command(argv: list[str], output_fd: int) -> int:
    """Starts a program of this Python environment with stdout and stderr on `output_fd`, and returns its process id."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    program = shutil.which(argv[0], path=environment["PATH"]) or argv[0]
    redirections = [(os.POSIX_SPAWN_DUP2, output_fd, 1), (os.POSIX_SPAWN_DUP2, output_fd, 2)]
    return os.posix_spawn(program, argv, environment, file_actions=redirections)


def run_command(command: str, launcher: Launcher = spawn_command) -> RunResult:
    """Runs `command` without a shell. Raises SystemExit, with the end of its output, if it fails."""
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.perf_counter()
        _, wait_status, usage = os.wait4(launcher(shlex.split(command), log_file.fileno()), 0)
        seconds = time.perf_counter() - start_time
        log_file.seek(0)
        output = log_file.read()
    if wait_status:
        sys.exit(f"command failed with exit code {os.waitstatus_to_exitcode(wait_status)}: {command}\n{output[-3000:]}")
    return RunResult(seconds, usage.ru_maxrss / 1024, output)


def run_interleaved(
    commands: Mapping[str, str], round_count: int, launcher: Launcher = spawn_command
) -> dict[str, list[RunResult]]:
    """Runs every command once per round, and returns the results by command name."""
    results: dict[str, list[RunResult]] = {name: [] for name in commands}
    for _ in range(round_count):
        for name, command in commands.items():
            results[name].append(run_command(command, launcher))
    return results


def is_throughput(unit: str) -> bool:
    return unit.endswith("/s")


def print_table(
    title: str, results: Mapping[str, Sequence[RunResult]], metric: Metric, unit: str, baselines: Sequence[str]
) -> None:
    """Prints each command's median `metric`, and its speedup over each of `baselines`, as a Markdown table.

    `metric` is a throughput if `unit` ends in "/s", and otherwise a duration.
    """
    medians = {name: statistics.median(map(metric, runs)) for name, runs in results.items()}
    speedup_headers = " | ".join(f"x {name}" for name in baselines)
    print(f"\n{title}\n\n| | {unit} | {speedup_headers} | whole command, s | peak MB |")
    print("|---" * (len(baselines) + 4) + "|")
    for name, runs in results.items():
        ratios = [medians[name] / medians[baseline] for baseline in baselines]
        speedups = ratios if is_throughput(unit) else [1 / ratio for ratio in ratios]
        cells = [
            f"{medians[name]:,.0f}" if is_throughput(unit) else f"{medians[name]:.2f}",
            *(f"{speedup:.2f}" for speedup in speedups),
            f"{statistics.median(run.seconds for run in runs):.1f}",
            f"{statistics.median(run.peak_mb for run in runs):,.0f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def format_size_flags(
    layer_count: int, embed_dim: int, ffn_dim: int, head_count: int, stacks: Sequence[str] = ("encoder", "decoder")
) -> str:
    return " ".join(
        f"--{stack}-layers {layer_count} --{stack}-embed-dim {embed_dim} --{stack}-ffn-embed-dim {ffn_dim} "
        f"--{stack}-attention-heads {head_count}"
        for stack in stacks
    )


TRANSLATOR_SIZES = {"tiny": (4, 128, 256, 4), "small": (6, 256, 512, 8), "base": (6, 512, 2048, 8)}
UPSTREAM_TRANSLATOR_FLAGS = {
    size: f"--arch transformer {format_size_flags(*dimensions)} --share-all-embeddings "
    "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
    for size, dimensions in TRANSLATOR_SIZES.items()
}


def build_job_command(library: str, model_path: str | Path, input_path: str | Path, **options: object) -> str:
    """Returns the timed_job.py command for `library`, a key of its JOB_BUILDERS. `options` go to that builder."""
    return shlex.join(["python", str(TIMED_JOB_SCRIPT), library, str(model_path), str(input_path), json.dumps(options)])


def parse_job_report(result: RunResult) -> dict[str, Any]:
    """Returns the "seconds" and "outputs" that timed_job.py printed."""
    return json.loads(result.output.splitlines()[-1])


def parse_inference_seconds(result: RunResult) -> float:
    """Returns the time that fairseq-generate or timed_job.py reports, which excludes startup and model loading."""
    match = re.search(r"Translated ([\d,]+) sentences .*\(([\d.]+) sentences/s", result.output)
    return int(match[1].replace(",", "")) / float(match[2]) if match else parse_job_report(result)["seconds"]
