"""Times training and decoding on a GPU, against upstream fairseq at its best batch size and flags.

CORPUS holds train, valid and test files in .fr and .en, as Multi30k does. WORK_DIRECTORY caches data and models.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest import mock

import sacrebleu
from forking import fork_command
from harness import (
    ADAM_FLAGS,
    UPSTREAM_TRANSLATOR_FLAGS,
    USER_DIR_FLAG,
    Metric,
    RunResult,
    build_job_command,
    is_throughput,
    parse_inference_seconds,
    parse_job_report,
    print_table,
    quote_path,
    run_command,
    run_interleaved,
)
from train_speed import PLUGIN_MODEL_FLAGS, build_training_command, parse_tokens_per_second

CASES = "train-base", "train-small", "train-tiny", "small-batch", "cuda-graphs", "bulk", "single", "precision"
VOCAB_SIZE = 8000
CORPUS_REPEAT_COUNT = 40
BULK_LINE_COUNT = 8000
UNBATCHED_LINE_COUNT = 100
SMALL_BATCH_TOKENS = 8192  # the plugin's default --max-tokens for a small corpus
UPSTREAM_TRAINING_FLAGS = (
    f"{ADAM_FLAGS} --lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 300 --fp16 --num-workers 12"
)
MAX_TOKENS_SWEEPS = {
    "base": (65536, 131072, 196608, 262144),
    "small": (65536, 131072, 262144, 393216),
    "tiny": (131072, 262144, 393216, 524288),
    "bulk": (30000, 80000, 240000),
}
# The base model's weights that one token is multiplied by. The cross-attention keys and values count for the source.
BASE_WEIGHTS_PER_TOKEN = {"fr": 6 * 14 * 512**2, "en": 6 * 14 * 512**2 + VOCAB_SIZE * 512}
FLOPS_PER_WEIGHT = 6  # forward and backward


def repeat_training_split(data_directory: Path, output_directory: Path) -> None:
    """Copies `data_directory` with its training split repeated, so that epoch boundaries do not affect the timing."""
    from fairseq.data import indexed_dataset

    shutil.copytree(data_directory, output_directory)
    for index_path in data_directory.glob("train.*.idx"):
        data_path = output_directory / f"{index_path.stem}.bin"
        builder = indexed_dataset.make_builder(str(data_path), "mmap", vocab_size=VOCAB_SIZE)
        for _ in range(CORPUS_REPEAT_COUNT):
            builder.merge_file_(str(index_path.with_suffix("")))
        builder.finalize(str(output_directory / index_path.name))


def parse_validation_nll(result: RunResult) -> float:
    log_line = [line for line in result.output.splitlines() if "| valid | {" in line][-1]
    return float(json.loads(log_line[log_line.index("{") :])["valid_nll_loss"])


class Comparison:
    """Compares commands by `metric`. Each command's first run is printed immediately, and reused as its first round."""

    def __init__(self, metric: Metric, unit: str) -> None:
        self.metric = metric
        self.unit = unit
        self.first_results: dict[str, RunResult] = {}

    def run_first_round(self, name: str, command: str) -> RunResult:
        if command not in self.first_results:
            result = run_command(command, fork_command)
            self.first_results[command] = result
            print(
                f"{name}: {self.metric(result):,.2f} {self.unit}; the command took {result.seconds:.1f} s", flush=True
            )
        return self.first_results[command]

    def tune_max_tokens(self, upstream_command: str, candidates: Iterable[int]) -> str:
        """Returns `upstream_command` with the fastest --max-tokens. Skips a candidate that runs out of memory."""
        measurements = {}
        for max_tokens in candidates:
            name = f"upstream --max-tokens {max_tokens}"
            command = f"{upstream_command} --max-tokens {max_tokens}"
            try:
                measurements[command] = self.metric(self.run_first_round(name, command))
            except SystemExit as error:
                print(f"{name}: failed with {str(error).strip().splitlines()[-1][:100]}")
        select_best = max if is_throughput(self.unit) else min
        return select_best(measurements, key=measurements.__getitem__)

    def run_rounds(self, title: str, commands: dict[str, str], round_count: int) -> dict[str, list[RunResult]]:
        results = {name: [self.run_first_round(name, command)] for name, command in commands.items()}
        for name, runs in run_interleaved(commands, round_count - 1, fork_command).items():
            results[name] += runs
        print_table(title, results, self.metric, self.unit, ["upstream"])
        return results


class Benchmark:
    """Prepares the corpus in `work_directory`. Each `run_*` method prints one case's results."""

    def __init__(
        self, corpus: Path, work_directory: Path, round_count: int, max_tokens_sweep: list[int] | None
    ) -> None:
        self.corpus = corpus
        self.work_directory = work_directory
        self.round_count = round_count
        self.max_tokens_sweep = max_tokens_sweep
        self.data_directory = work_directory / "data"
        self.repeated_data_directory = work_directory / "large"
        self.upstream_checkpoint = work_directory / "upstream/checkpoint_last.pt"
        self.imported_checkpoint = work_directory / "imported.pt"
        if not self.data_directory.exists():
            run_command(
                f"fairseq-plugin prepare translation -s fr -t en --train {quote_path(corpus / 'train')} "
                f"--valid {quote_path(corpus / 'valid')} --vocab-size {VOCAB_SIZE} "
                f"--dest {quote_path(self.data_directory)}"
            )
            repeat_training_split(self.data_directory, self.repeated_data_directory)

    def build_upstream_training_command(self, size: str) -> str:
        """Upstream's batches are larger than the plugin's, so it needs fewer updates."""
        command = build_training_command(self.repeated_data_directory, log_interval=6)
        return f"{command} {UPSTREAM_TRANSLATOR_FLAGS[size]} {UPSTREAM_TRAINING_FLAGS}"

    def build_plugin_training_command(self, size: str) -> str:
        command = build_training_command(self.repeated_data_directory, log_interval=150)
        return f"{command} {USER_DIR_FLAG} {PLUGIN_MODEL_FLAGS[size]}"

    def run_training(self, size: str) -> None:
        comparison = Comparison(parse_tokens_per_second, "tokens/s")
        plugin_command = self.build_plugin_training_command(size)
        comparison.run_first_round("plugin", plugin_command)
        upstream_command = comparison.tune_max_tokens(
            self.build_upstream_training_command(size), self.max_tokens_sweep or MAX_TOKENS_SWEEPS[size]
        )
        commands = {"upstream": upstream_command, "plugin": plugin_command}
        results = comparison.run_rounds(f"Training, {size}", commands, self.round_count)
        if size == "base":
            self.print_base_model_flops(statistics.median(map(parse_tokens_per_second, results["plugin"])))

    def print_base_model_flops(self, tokens_per_second: float) -> None:
        byte_counts = {
            language: (self.data_directory / f"train.fr-en.{language}.bin").stat().st_size for language in ("fr", "en")
        }
        weight_count = sum(BASE_WEIGHTS_PER_TOKEN[language] * count for language, count in byte_counts.items())
        flops_per_token = FLOPS_PER_WEIGHT * weight_count / byte_counts["en"]
        print(
            f"The model's matrix multiplications: {flops_per_token / 1e6:.0f} MFLOP per target token, "
            f"{flops_per_token * tokens_per_second / 1e12:.0f} TFLOP/s"
        )

    def run_small_batch(self) -> None:
        batch_flag = f"--max-tokens {SMALL_BATCH_TOKENS}"
        upstream_command = self.build_upstream_training_command("base")
        commands = {
            "upstream": f"{upstream_command} {batch_flag} --log-interval 20 --max-update 80",
            "plugin": f"{self.build_plugin_training_command('base')} {batch_flag}",
        }
        comparison = Comparison(parse_tokens_per_second, "tokens/s")
        comparison.run_rounds(f"Training, base, batches of {SMALL_BATCH_TOKENS}", commands, self.round_count)

    def run_cuda_graphs(self, seeds: list[int]) -> None:
        """Trains with CUDA graphs and with --no-graphs, once per seed. Several seeds also get a mean and stdev."""
        for size in ("base", "tiny"):
            for mode, flags in (("graphs", ""), ("--no-graphs", "--no-graphs")):
                samples: defaultdict[str, list[float]] = defaultdict(list)
                for seed in seeds:
                    metrics = self.measure_short_training(size, f"{flags} --seed {seed}")
                    summary = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
                    print(f"{size}, {mode}, seed {seed}: {summary}", flush=True)
                    for name, value in metrics.items():
                        samples[name].append(value)
                if len(seeds) > 1:
                    summary = ", ".join(
                        f"{name} {statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"
                        for name, values in samples.items()
                    )
                    print(f"{size}, {mode}, mean ± stdev: {summary}", flush=True)

    def measure_short_training(self, size: str, flags: str) -> dict[str, float]:
        """Trains for the minimum number of updates that enables CUDA graphs, with an empty Triton cache."""
        with tempfile.TemporaryDirectory() as save_dir, mock.patch.dict(os.environ, TRITON_CACHE_DIR=save_dir):
            result = run_command(
                f"fairseq-train {quote_path(self.data_directory)} {USER_DIR_FLAG} {PLUGIN_MODEL_FLAGS[size]} "
                f"--max-update 300 {flags} --save-dir {save_dir} --validate-interval 99 --save-interval 99 "
                "--no-save-optimizer-state --log-format json",
                fork_command,
            )
            bleu = self.measure_bleu(Path(save_dir, "checkpoint_last.pt"), "valid")
        return {"seconds": result.seconds, "validation NLL": parse_validation_nll(result), "BLEU": bleu}

    def measure_bleu(self, checkpoint: Path, split: str, **options: str) -> float:
        command = build_job_command("plugin", checkpoint, self.corpus / f"{split}.fr", method="translate", **options)
        translations = parse_job_report(run_command(command, fork_command))["outputs"]
        references = (self.corpus / f"{split}.en").read_text("utf-8").splitlines()
        return sacrebleu.corpus_bleu(translations, [references]).score

    def ensure_checkpoints(self) -> None:
        """Trains an upstream base model and imports it, unless an earlier run did."""
        if self.imported_checkpoint.exists():
            return
        data_directory = quote_path(self.data_directory)
        run_command(
            f"fairseq-train {data_directory} {UPSTREAM_TRANSLATOR_FLAGS['base']} {UPSTREAM_TRAINING_FLAGS} "
            "--max-tokens 8192 --num-workers 1 --max-epoch 10 --disable-validation --save-interval 10 "
            f"--no-save-optimizer-state --no-epoch-checkpoints --save-dir {quote_path(self.upstream_checkpoint.parent)}"
        )
        run_command(
            f"fairseq-plugin import {quote_path(self.upstream_checkpoint)} --data {data_directory} "
            f"--output {quote_path(self.imported_checkpoint)}"
        )

    def run_decoding(self, split: str, line_count: int, unbatched: bool) -> None:
        self.ensure_checkpoints()
        prefix = self.work_directory / f"text{line_count}"
        for language in ("fr", "en"):
            lines = (self.corpus / f"{split}.{language}").read_text("utf-8").splitlines(keepends=True)
            Path(f"{prefix}.{language}").write_text("".join(lines[:line_count]), "utf-8")
        data_directory = self.work_directory / f"data{line_count}"
        if not data_directory.exists():
            run_command(
                f"fairseq-plugin prepare translation -s fr -t en --train {quote_path(self.corpus / 'valid')} "
                f"--valid {quote_path(prefix)} --vocab-from {quote_path(self.data_directory)} "
                f"--dest {quote_path(data_directory)}"
            )

        # The maximum length equals that of `translate`.
        generate_command = (
            f"fairseq-generate {quote_path(data_directory)} --gen-subset valid --quiet --fp16 --num-workers 0 "
            "--max-len-a 3 --max-len-b 30"
        )
        title = f"Beam 5, {line_count} lines"
        if unbatched:
            generate_command += " --batch-size 1"
            title += ", one at a time"
        comparison = Comparison(parse_inference_seconds, "s")
        upstream_command = f"{generate_command} --path {quote_path(self.upstream_checkpoint)}"
        if not unbatched:
            candidates = self.max_tokens_sweep or MAX_TOKENS_SWEEPS["bulk"]
            upstream_command = comparison.tune_max_tokens(upstream_command, candidates)
        checkpoint = self.imported_checkpoint
        plugin_flags = f"{USER_DIR_FLAG} --task notes_translation --path {quote_path(checkpoint)}"
        commands = {
            "upstream": upstream_command,
            "fairseq-generate": f"{generate_command} {plugin_flags}",
            "translate": build_job_command(
                "plugin", checkpoint, f"{prefix}.fr", method="translate", unbatched=unbatched
            ),
        }
        comparison.run_rounds(title, commands, self.round_count)

    def run_precision(self) -> None:
        self.ensure_checkpoints()
        for split in ("valid", "test"):
            scores = {
                precision: round(self.measure_bleu(self.imported_checkpoint, split, precision=precision), 2)
                for precision in ("auto", "fp32")
            }
            print(split, scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIRECTORY")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", help="the --max-tokens values to sweep for upstream fairseq")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="the --seed values of the cuda-graphs case")
    args = parser.parse_args()
    # cuDNN builds an attention plan for each new batch shape, which would dominate the upstream model's time.
    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    benchmark = Benchmark(args.corpus, args.work_directory, args.rounds, args.batches)
    cases: dict[str, Callable[[], None]] = {
        **{f"train-{size}": partial(benchmark.run_training, size) for size in UPSTREAM_TRANSLATOR_FLAGS},
        "small-batch": benchmark.run_small_batch,
        "cuda-graphs": partial(benchmark.run_cuda_graphs, args.seeds),
        "bulk": partial(benchmark.run_decoding, "train", BULK_LINE_COUNT, unbatched=False),
        "single": partial(benchmark.run_decoding, "test", UNBATCHED_LINE_COUNT, unbatched=True),
        "precision": benchmark.run_precision,
    }
    for case in args.cases:
        cases[case]()


if __name__ == "__main__":
    main()
