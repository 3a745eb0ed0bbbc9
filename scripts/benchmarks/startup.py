"""Times whole `translate --fast` commands on a few lines, against a minimal CTranslate2 program, with t5-small.

TEXT has English lines. Both sides use int8, the model's beam size and every core, with a warm page cache.
The first run of a checkpoint fills the model cache, and the repeat run reads it.
"""

import argparse
import compileall
import shutil
import statistics
import tempfile
from pathlib import Path

from harness import RunResult, print_table, quote_path, run_command, run_interleaved

import fairseq_plugin
from fairseq_plugin.backends.compiled.cache import SIZE_VARIABLE

T5_MODEL = "google-t5/t5-small"
BEAM_SIZE = 4
PEER_SCRIPT = Path(__file__).with_name("ctranslate2_minimal.py")
PEER = "CTranslate2"


def convert_models(directory: Path) -> None:
    """Writes those of the checkpoint, the compiled model and the CTranslate2 model that `directory` lacks."""
    checkpoint, compiled, peer_model = (quote_path(directory / name) for name in ("t5.pt", "compiled", "ctranslate2"))
    if not (directory / "t5.pt").exists():
        run_command(f"fairseq-plugin import {T5_MODEL} --output {checkpoint}")
    if not (directory / "compiled").exists():
        run_command(f"fairseq-plugin export {checkpoint} --format compiled --fast --output {compiled}")
    if not (directory / "ctranslate2").exists():
        from huggingface_hub import hf_hub_download

        run_command(f"ct2-transformers-converter --model {T5_MODEL} --quantization int8 --output_dir {peer_model}")
        shutil.copy(hf_hub_download(T5_MODEL, "spiece.model"), directory / "ctranslate2" / "sentencepiece.model")


def build_commands(directory: Path, input_path: Path, cache_directory: Path) -> dict[str, str]:
    source = quote_path(input_path)
    flags = f"--fast --device cpu --beam {BEAM_SIZE} --target-lang fr --input {source}"
    checkpoint_command = f"fairseq-plugin translate {quote_path(directory / 't5.pt')} {flags}"
    cached_command = f"env -u {SIZE_VARIABLE} XDG_CACHE_HOME={quote_path(cache_directory)} {checkpoint_command}"
    return {
        PEER: f"python {quote_path(PEER_SCRIPT)} {quote_path(directory / 'ctranslate2')} {source} {BEAM_SIZE}",
        "compiled": f"fairseq-plugin translate {quote_path(directory / 'compiled')} {flags}",
        "checkpoint, first run": cached_command,
        "checkpoint, repeat run": cached_command,
    }


def run_rounds(commands: dict[str, str], round_count: int, cache_directory: Path) -> dict[str, list[RunResult]]:
    """Like `run_interleaved`, with an empty model cache at the start of each round."""
    rounds = []
    for _ in range(round_count):
        shutil.rmtree(cache_directory, ignore_errors=True)
        rounds.append(run_interleaved(commands, 1))
    return {name: [results[name][0] for results in rounds] for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", type=Path, help="a directory that keeps the converted models between runs")
    args = parser.parse_args()
    compileall.compile_dir(Path(fairseq_plugin.__file__).parent, quiet=1)  # as pip does when it installs a package
    lines = args.text.read_text("utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = args.models or Path(temp_directory)
        convert_models(directory)
        input_path = Path(temp_directory, "input.txt")
        cache_directory = Path(temp_directory, "cache")
        commands = build_commands(directory, input_path, cache_directory)
        input_path.write_text(lines[0], "utf-8")
        run_interleaved(commands, 1)  # fills the page cache and the kernel cache
        for line_count in (1, 20):
            input_path.write_text("".join(lines[:line_count]), "utf-8")
            results = run_rounds(commands, args.rounds, cache_directory)
            outputs = [runs[0].output for name, runs in results.items() if name != PEER]
            if not all(output.endswith(outputs[0]) for output in outputs):  # a first run starts with a notice
                raise SystemExit("the compiled model's output differs from the checkpoint's")
            print_table(f"{line_count} lines", results, lambda run: run.seconds, "s", [PEER])
            peak_mb = {name: statistics.median(run.peak_mb for run in runs) for name, runs in results.items()}
            print(f"\nThe compiled model's peak memory is {peak_mb['compiled'] / peak_mb[PEER]:.2f} times {PEER}'s.")


if __name__ == "__main__":
    main()
