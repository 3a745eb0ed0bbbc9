"""Times `translate` against CTranslate2, from raw text to raw text, with the same trained weights.

MODEL is a translation checkpoint, or t5-small. PREFIX.SOURCE holds the text, and PREFIX.TARGET its references.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sacrebleu
from harness import (
    USER_DIR_FLAG,
    RunResult,
    build_job_command,
    parse_inference_seconds,
    parse_job_report,
    print_table,
    quote_path,
    run_command,
    run_interleaved,
)

DEFAULT_CASES = "fast", "greedy-int8", "single-int8", "exact", "greedy", "single"
T5_MODEL = "google-t5/t5-small"
T5_PREFIX = "translate English to French: "
CORE_COUNT = len(os.sched_getaffinity(0))
BEAM_SIZE = 5
BLEU_TOLERANCE = 0.1
T5_TUNING_LINE_COUNT = 192
UNBATCHED_LINE_COUNT = 100


def measure_seconds(command: str) -> float:
    return parse_inference_seconds(run_command(command))


class Benchmark:
    """Converts the model for both libraries in `temp_directory`. Each `run_*` method prints one case's tables."""

    def __init__(self, args: argparse.Namespace, temp_directory: Path) -> None:
        self.args = args
        self.temp_directory = temp_directory
        self.is_t5 = args.model == "t5-small"
        self.exact_bleu = args.exact_bleu
        self.sources = self.read_lines(args.source)
        self.references = self.read_lines(args.target)
        self.input_path = self.write_lines(self.sources, f"text.{args.source}")
        self.write_lines(self.references, f"text.{args.target}")
        self.checkpoint = temp_directory / "t5.pt" if self.is_t5 else args.model
        if self.is_t5:
            self.convert_t5()
        else:
            self.export_checkpoint()

    def read_lines(self, language: str) -> list[str]:
        return Path(f"{self.args.prefix}.{language}").read_text("utf-8").split("\n")[: -1 : self.args.every]

    def write_lines(self, lines: list[str], file_name: str) -> Path:
        path = self.temp_directory / file_name
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path

    def convert_t5(self) -> None:
        from huggingface_hub import hf_hub_download

        run_command(f"fairseq-plugin import {T5_MODEL} --output {self.checkpoint}")
        for compute_type in ("int8", "float32"):
            directory = self.temp_directory / compute_type
            run_command(
                f"ct2-transformers-converter --model {T5_MODEL} --quantization {compute_type} --output_dir {directory}"
            )
            shutil.copy(hf_hub_download(T5_MODEL, "spiece.model"), directory / "sentencepiece.model")

    def export_checkpoint(self) -> None:
        directory = self.temp_directory / "float32"
        run_command(f"fairseq-plugin export {quote_path(self.checkpoint)} --format ctranslate2 --output {directory}")
        (self.temp_directory / "int8").symlink_to("float32")  # CTranslate2 quantizes at load time

    def compute_bleu(self, result: RunResult) -> float:
        translations = parse_job_report(result)["outputs"]
        return sacrebleu.corpus_bleu(translations, [self.references[: len(translations)]]).score

    def build_plugin_command(self, input_path: Path, model: Path | None = None, **options: object) -> str:
        options.update(method="translate", device="cpu", target_lang=self.args.target)
        return build_job_command("plugin", model or self.checkpoint, input_path, **options)

    def export_compiled_model(self) -> Path:
        directory = self.temp_directory / "compiled"
        run_command(
            f"fairseq-plugin export {quote_path(self.checkpoint)} --format compiled --fast --output {directory} "
            f"--directions {self.args.source}-{self.args.target}"
        )
        return directory

    def build_ctranslate2_command(
        self,
        input_path: Path,
        compute_type: str,
        beam_size: int,
        worker_count: int = CORE_COUNT,
        batch_size: int = 32,
        thread_count: int | None = None,
        unbatched: bool = False,
    ) -> str:
        """`thread_count` is per worker. By default the workers divide all cores between them."""
        return build_job_command(
            "ctranslate2",
            self.temp_directory / compute_type,
            input_path,
            compute_type=compute_type,
            beam_size=beam_size,
            worker_count=worker_count,
            thread_count=thread_count or CORE_COUNT // worker_count,
            max_batch_size=batch_size,
            prefix=T5_PREFIX if self.is_t5 else "",
            unbatched=unbatched,
        )

    def tune_ctranslate2(self, compute_type: str, beam_size: int) -> str:
        """Returns the fastest command, out of one worker per core at several batch sizes and one worker in total."""
        sample_path = self.write_lines(self.sources[:T5_TUNING_LINE_COUNT] if self.is_t5 else self.sources, "sample")
        beam_batch_sizes = [8, 16, 32] if self.is_t5 else [8, 16, 32, 64]
        batch_sizes = [16, 32, 64, 128] if beam_size == 1 else beam_batch_sizes
        configs = [*((CORE_COUNT, batch_size) for batch_size in batch_sizes), (1, batch_sizes[2])]
        build_command = partial(self.build_ctranslate2_command, sample_path, compute_type, beam_size)
        worker_count, batch_size = min(configs, key=lambda config: measure_seconds(build_command(*config)))
        print(f"\nCTranslate2 {compute_type}, beam {beam_size}: {worker_count} workers, batches of {batch_size}")
        return self.build_ctranslate2_command(self.input_path, compute_type, beam_size, worker_count, batch_size)

    def build_generate_command(self, flags: str) -> str:
        """Returns a fairseq-generate command. The first call prepares its data directory."""
        data_directory = self.temp_directory / "data"
        prefix = self.temp_directory / "text"
        checkpoint = quote_path(self.checkpoint)
        if not data_directory.exists():
            run_command(
                f"fairseq-plugin prepare translation -s {self.args.source} -t {self.args.target} --train {prefix} "
                f"--valid {prefix} --test {prefix} --vocab-from {checkpoint} --dest {data_directory}"
            )
        return (
            f"fairseq-generate {data_directory} --path {checkpoint} {flags} {USER_DIR_FLAG} "
            "--task notes_translation --cpu --quiet"
        )

    def compare_commands(
        self, title: str, ctranslate2_command: str, plugin_commands: dict[str, str]
    ) -> dict[str, list[RunResult]]:
        results = run_interleaved({"CTranslate2": ctranslate2_command, **plugin_commands}, self.args.rounds)
        print_table(title, results, parse_inference_seconds, "s", ["CTranslate2"])
        scores = {
            name: round(self.compute_bleu(runs[0]), 2) for name, runs in results.items() if "generate" not in name
        }
        print("BLEU:", scores)
        return results

    def run_fast(self) -> None:
        """Times a compiled model against the smallest beam size that reaches its BLEU or that of the exact search.

        If none does, it gets the smallest within BLEU_TOLERANCE of its own best.
        """
        fast_command = self.build_plugin_command(
            self.input_path, self.export_compiled_model(), beam=BEAM_SIZE, fast=True
        )
        exact_command = self.build_plugin_command(self.input_path, beam=BEAM_SIZE)
        fast_bleu = self.compute_bleu(run_command(fast_command))
        min_bleu = min(fast_bleu, self.exact_bleu or self.compute_bleu(run_command(exact_command)))
        bleu_scores = {}
        for beam_size in range(1, BEAM_SIZE + 1):
            result = run_command(self.build_ctranslate2_command(self.input_path, "int8", beam_size, batch_size=16))
            bleu = bleu_scores[beam_size] = self.compute_bleu(result)
            print(f"CTranslate2 int8, beam {beam_size}: {bleu:.2f} BLEU in {parse_inference_seconds(result):.2f} s")
            if bleu >= min_bleu:
                break
        else:
            min_bleu = max(bleu_scores.values()) - BLEU_TOLERANCE
        best_beam_size = min(size for size, bleu in bleu_scores.items() if bleu >= min_bleu)
        self.compare_commands("--fast", self.tune_ctranslate2("int8", best_beam_size), {"translate": fast_command})

    def run_core_scaling(self) -> None:
        """Times --fast on all cores, on half of them and on a quarter."""
        build_command = partial(self.build_ctranslate2_command, self.input_path, "int8", BEAM_SIZE)
        seconds = {size: round(measure_seconds(build_command(batch_size=size)), 2) for size in (8, 16, 32, 64)}
        batch_size = min(seconds, key=seconds.__getitem__)
        print(f"{len(self.sources)} lines. CTranslate2's seconds by batch size: {seconds}")
        plugin_commands = {
            name: self.build_plugin_command(self.input_path, beam=BEAM_SIZE, fast=True, may_fork=may_fork)
            for name, may_fork in (("processes", True), ("threads", False))
        }
        for core_count in filter(None, (CORE_COUNT, CORE_COUNT // 2, CORE_COUNT // 4)):
            core_ids = sorted(os.sched_getaffinity(0))[:core_count]
            taskset = f"taskset -c {','.join(map(str, core_ids))}"
            self.compare_commands(
                f"--fast, {core_count} cores; CTranslate2's batch size is {batch_size}",
                f"{taskset} {build_command(core_count, batch_size, thread_count=1)}",
                {name: f"{taskset} {command}" for name, command in plugin_commands.items()},
            )

    def run_exact(self) -> None:
        commands = {
            "translate": self.build_plugin_command(self.input_path, beam=BEAM_SIZE),
            "fairseq-generate": self.build_generate_command(f"--beam {BEAM_SIZE}"),
        }
        if not self.is_t5:
            commands["fairseq-generate --batch-size 64"] = f"{commands['fairseq-generate']} --batch-size 64"
        results = self.compare_commands("Exact", self.tune_ctranslate2("float32", BEAM_SIZE), commands)
        self.exact_bleu = self.compute_bleu(results["translate"][0])

    def run_greedy(self, compute_type: str) -> None:
        command = self.build_plugin_command(self.input_path, beam=1, fast=compute_type == "int8")
        self.compare_commands(f"Greedy, {compute_type}", self.tune_ctranslate2(compute_type, 1), {"translate": command})

    def run_unbatched(self, compute_type: str, beam_size: int) -> None:
        input_path = self.write_lines(self.sources[:UNBATCHED_LINE_COUNT], "single")
        ctranslate2_commands = [
            self.build_ctranslate2_command(input_path, compute_type, beam_size, worker_count, unbatched=True)
            for worker_count in (1, CORE_COUNT)
        ]
        command = self.build_plugin_command(input_path, beam=beam_size, fast=compute_type == "int8", unbatched=True)
        self.compare_commands(
            f"{UNBATCHED_LINE_COUNT} lines, one at a time, {compute_type}, beam {beam_size}",
            min(ctranslate2_commands, key=measure_seconds),
            {"translate": command},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "prefix", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth line")
    parser.add_argument("--cases", nargs="+", choices=(*DEFAULT_CASES, "cores"), default=DEFAULT_CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exact-bleu", type=float, help="BLEU of the exact search, to skip measuring it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark = Benchmark(args, Path(temp_directory))
        cases: dict[str, Callable[[], None]] = {
            "fast": benchmark.run_fast,
            "greedy-int8": partial(benchmark.run_greedy, "int8"),
            "single-int8": partial(benchmark.run_unbatched, "int8", 1),
            "exact": benchmark.run_exact,
            "greedy": partial(benchmark.run_greedy, "float32"),
            "single": partial(benchmark.run_unbatched, "float32", BEAM_SIZE),
            "cores": benchmark.run_core_scaling,
        }
        for case in args.cases:
            cases[case]()


if __name__ == "__main__":
    main()
