"""Times decoding against upstream fairseq's generator, with the same weights.

CHECKPOINT is an upstream transformer, as from time_to_quality.py. DATA is its data directory, with a test split.
"""

import argparse
import json
import tempfile
from pathlib import Path

from harness import (
    USER_DIR_FLAG,
    build_job_command,
    parse_inference_seconds,
    print_table,
    quote_path,
    run_command,
    run_interleaved,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="extra flags for fairseq-generate")
    parser.add_argument("--upstream-max-tokens", type=int, default=2048, help="upstream fairseq's fastest batch size")
    args = parser.parse_args()
    source_lang, _ = json.loads(Path(args.data, "fairseq-plugin.json").read_text())["languages"]
    input_path = Path(args.data, "raw", f"test.{source_lang}")
    checkpoint = quote_path(args.checkpoint)
    base_command = f"fairseq-generate {quote_path(args.data)} --quiet --num-workers 0 {args.flags}"
    upstream_command = f"{base_command} --max-tokens {args.upstream_max_tokens}"
    with tempfile.TemporaryDirectory() as temp_directory:
        imported_path = f"{temp_directory}/imported.pt"
        run_command(f"fairseq-plugin import {checkpoint} --data {quote_path(args.data)} --output {imported_path}")
        plugin_command = f"{base_command} {USER_DIR_FLAG} --task notes_translation --path {imported_path}"
        commands = {
            "upstream": f"{upstream_command} --path {checkpoint}",
            "plugin model, upstream task": f"{upstream_command} {USER_DIR_FLAG} --path {imported_path}",
            "fairseq-generate": plugin_command,
            "fairseq-generate --fast": f"{plugin_command} --fast",
            "translate": build_job_command("plugin", imported_path, input_path, method="translate"),
        }
        print_table("Beam 5", run_interleaved(commands, args.rounds), parse_inference_seconds, "s", ["upstream"])


if __name__ == "__main__":
    main()
