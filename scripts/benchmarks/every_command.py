"""Times every command that each checkpoint supports, on one line of TEXT and on all lines, including startup."""

import argparse
import tempfile
from pathlib import Path

from harness import USER_DIR_FLAG, RunResult, quote_path, run_command

import fairseq_plugin
from fairseq_plugin.checkpoint.files import read_checkpoint, read_state
from fairseq_plugin.text.line_reader import read_lines


def build_inputs(checkpoint: str, lines: list[str]) -> dict[str, list[str]]:
    """Returns the input lines of each command that `checkpoint` supports, by command name."""
    model = fairseq_plugin.load(checkpoint)
    method_inputs = {
        "translate": lines,
        "classify": lines,
        "tag": lines,
        "fill_mask": [line.replace(" ", " <mask> ", 1) for line in lines],
        "score": lines,
        "next_word": [" ".join(line.split()[:8]) for line in lines],
    }
    inputs = {method.replace("_", "-"): texts for method, texts in method_inputs.items() if hasattr(model, method)}
    if inputs:
        inputs["fairseq-interactive"] = list(inputs.values())[-1]
    if model.checkpoint.metadata.family != "ngram":
        inputs["embed"] = lines
        inputs["similar"] = model.word_vectors.words[: len(lines)]
    return inputs


def build_command(name: str, checkpoint: str) -> str:
    if name != "fairseq-interactive":
        return f"fairseq-plugin {name} {quote_path(checkpoint)}"
    task_name = read_state(checkpoint)["cfg"]["task"]["_name"]
    length_flag = "--max-len-b 5" if "language" in task_name else ""
    return (
        f"fairseq-interactive . {USER_DIR_FLAG} --task {task_name} --path {quote_path(checkpoint)} "
        f"--buffer-size 4096 --max-tokens 12000 {length_flag}"
    )


def run_with_input(command: str, lines: list[str]) -> RunResult:
    with tempfile.TemporaryDirectory() as temp_directory:
        input_path = Path(temp_directory, "input")
        input_path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return run_command(f"{command} --input {input_path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("checkpoints", nargs="+")
    args = parser.parse_args()
    print("| Model | Command | One line, s | All lines, s | Peak MB |\n|---|---|---|---|---|")
    for checkpoint in args.checkpoints:
        arch = read_checkpoint(checkpoint).metadata.arch
        for name, lines in build_inputs(checkpoint, list(read_lines(args.text))).items():
            command = build_command(name, checkpoint)
            one_line_result = run_with_input(command, lines[:1])
            full_result = run_with_input(command, lines)
            timings = f"{one_line_result.seconds:.1f} | {full_result.seconds:.1f}"
            print(f"| {arch} | {name} | {timings} | {full_result.peak_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main()
