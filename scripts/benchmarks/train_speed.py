"""Training throughput on a CPU, against upstream fairseq at the same model size, batch size, dropout and optimizer.

DATA is a data directory: of translation for tiny, small and base, and otherwise of text. For a GPU, see gpu_speed.py.
"""

import argparse
import json
import os
from pathlib import Path

from harness import (
    ADAM_FLAGS,
    UPSTREAM_TRANSLATOR_FLAGS,
    USER_DIR_FLAG,
    RunResult,
    format_size_flags,
    print_table,
    quote_path,
    run_interleaved,
)

PLUGIN_MODEL_FLAGS = {
    "tiny": "--task notes_translation --arch notes_transformer_tiny",
    "small": "--task notes_translation --arch notes_transformer_small",
    "base": "--task notes_translation --arch notes_transformer",
    "bert": "--task notes_masked_lm --arch notes_bert_small",
    "lstm_lm": "--task notes_language_modeling --arch notes_lstm_lm",
    "transformer_lm": "--task notes_language_modeling --arch notes_transformer_lm",
}
UPSTREAM_LM_FLAGS = "--task language_modeling --sample-break-mode eos --share-decoder-input-output-embed"
UPSTREAM_MODEL_FLAGS = {
    **UPSTREAM_TRANSLATOR_FLAGS,
    # Full blocks have no padding, which is the upstream task's best case.
    "bert": f"--task masked_lm --criterion masked_lm --arch roberta {format_size_flags(12, 256, 512, 8, ['encoder'])} "
    "--tokens-per-sample 128 --sample-break-mode none --attention-dropout 0 --activation-fn relu",
    "lstm_lm": f"{UPSTREAM_LM_FLAGS} --arch lstm_lm --decoder-embed-dim 256 --decoder-hidden-size 512 "
    "--decoder-out-embed-dim 256",
    "transformer_lm": f"{UPSTREAM_LM_FLAGS} --arch transformer_lm {format_size_flags(4, 256, 512, 8, ['decoder'])}",
}
DEFAULT_LOG_INTERVALS = {"tiny": 15, "small": 6, "base": 2, "bert": 4, "lstm_lm": 6, "transformer_lm": 6}
INTERVAL_COUNT = 4  # the first is a warm-up, and is not measured


def build_training_command(data_directory: str | Path, log_interval: int) -> str:
    return (
        f"fairseq-train {quote_path(data_directory)} --no-save --disable-validation --log-format json "
        f"--log-interval {log_interval} --max-update {log_interval * INTERVAL_COUNT} --save-dir runs/benchmark"
    )


def parse_tokens_per_second(result: RunResult) -> float:
    """Returns the throughput of a `build_training_command` run, over all log intervals but the first."""
    log_lines = [line for line in result.output.splitlines() if "| train_inner |" in line]
    records = [json.loads(line[line.index("{") :]) for line in log_lines[1:]]
    token_count = sum(float(record["wpb"]) for record in records)
    seconds = sum(float(record["wpb"]) / float(record["wps"]) for record in records)
    return token_count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("model", choices=list(PLUGIN_MODEL_FLAGS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--interval", type=int, help=f"updates in each of the {INTERVAL_COUNT} log intervals")
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--flags", default="", help="extra fairseq-train flags for every run")
    args = parser.parse_args()

    log_interval = args.interval or DEFAULT_LOG_INTERVALS[args.model]
    base_command = f"{build_training_command(args.data, log_interval)} --cpu {args.flags}"
    plugin_command = f"{base_command} {USER_DIR_FLAG} {PLUGIN_MODEL_FLAGS[args.model]}"
    shared_flags = (
        f"{ADAM_FLAGS} --lr 1e-4 --lr-scheduler fixed --clip-norm 0 --dropout 0.1 --max-tokens {args.max_tokens}"
    )
    fp32_command = f"{plugin_command} {shared_flags} --precision fp32"
    commands = {
        "upstream": f"{base_command} {UPSTREAM_MODEL_FLAGS[args.model]} {shared_flags} --num-workers 0",
        "plugin, --precision fp32": fp32_command,
        "plugin": f"{plugin_command} {shared_flags}",
        "plugin, all defaults": plugin_command,
    }
    if args.model in UPSTREAM_TRANSLATOR_FLAGS:
        commands["plugin, --precision fp32 --full-softmax"] = f"{fp32_command} --full-softmax"
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # fp32 is then the default
        del commands["plugin"]
    results = run_interleaved(commands, args.rounds)
    print_table(f"Training, {args.model}", results, parse_tokens_per_second, "tokens/s", ["upstream"])


if __name__ == "__main__":
    main()
