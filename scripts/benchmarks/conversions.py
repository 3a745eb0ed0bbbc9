"""Checks that import and export preserve greedy translations, and measures their time and memory on base-size models.

CHECKPOINT is a trained upstream transformer, and DATA is its data directory, with a test split.
"""

import argparse
import re
import tempfile
from pathlib import Path

from harness import (
    ADAM_FLAGS,
    UPSTREAM_TRANSLATOR_FLAGS,
    USER_DIR_FLAG,
    build_job_command,
    parse_job_report,
    quote_path,
    run_command,
)

from fairseq_plugin.data.data_directory import read_manifest, read_tokenizer


def generate_translations(data_directory: Path, flags: str) -> list[str]:
    """Returns fairseq-generate's greedy translations of the test split, detokenized and in input order."""
    output = run_command(f"fairseq-generate {quote_path(data_directory)} --beam 1 --num-workers 0 {flags}").output
    hypotheses = re.findall(r"^H-(\d+)\t\S+\t(.*)$", output, re.MULTILINE)
    hypotheses.sort(key=lambda hypothesis: int(hypothesis[0]))
    tokenizer = read_tokenizer(data_directory)
    return [tokenizer.detokenize(pieces.split()) for _, pieces in hypotheses]


def print_agreement(name: str, actual: list[str], expected: list[str]) -> None:
    match_count = sum(first == second for first, second in zip(actual, expected, strict=True))
    print(f"{name}: {match_count} of {len(expected)} greedy translations are unchanged")


def measure_agreement(checkpoint: str, data_directory: Path, temp_directory: str) -> None:
    imported_path = f"{temp_directory}/imported.pt"
    export_path = f"{temp_directory}/ct2"
    run_command(
        f"fairseq-plugin import {quote_path(checkpoint)} --data {quote_path(data_directory)} --output {imported_path}"
    )
    run_command(f"fairseq-plugin export {imported_path} --format ctranslate2 --output {export_path}")
    upstream_translations = generate_translations(data_directory, f"--path {quote_path(checkpoint)}")
    plugin_flags = f"{USER_DIR_FLAG} --task notes_translation --path {imported_path}"
    plugin_translations = generate_translations(data_directory, plugin_flags)
    source_lang = read_manifest(data_directory)["languages"][0]
    ctranslate2_command = build_job_command(
        "ctranslate2",
        export_path,
        data_directory / "raw" / f"test.{source_lang}",
        worker_count=1,
        thread_count=1,
        compute_type="float32",
        beam_size=1,
        max_decoding_length=200,
    )
    print_agreement("import", plugin_translations, upstream_translations)
    print_agreement("export", parse_job_report(run_command(ctranslate2_command))["outputs"], plugin_translations)


def measure_time_and_memory(data_directory: Path, bert_name: str, directory: str) -> None:
    data_argument = quote_path(data_directory)
    run_command(
        f"fairseq-train {data_argument} {UPSTREAM_TRANSLATOR_FLAGS['base']} {ADAM_FLAGS} --lr 0 --batch-size 1 "
        f"--max-update 1 --disable-validation --save-dir {directory}"
    )
    baseline_mb = run_command("python -c 'import fairseq'").peak_mb
    for file_name, arguments in (
        ("base.pt", f"import {directory}/checkpoint_last.pt --data {data_argument} --output {directory}/base.pt"),
        ("base.pt", f"export {directory}/base.pt --format ctranslate2 --output {directory}/base-ct2"),
        ("bert.pt", f"import {quote_path(bert_name)} --output {directory}/bert.pt"),
        ("bert.pt", f"export {directory}/bert.pt --format huggingface --output {directory}/bert-hf"),
        ("t5.pt", f"import google-t5/t5-small --output {directory}/t5.pt"),
        ("bart.pt", f"import facebook/bart-base --output {directory}/bart.pt"),
    ):
        result = run_command(f"fairseq-plugin {arguments}")
        file_mb = Path(directory, file_name).stat().st_size / 2**20
        memory = f"{(result.peak_mb - baseline_mb) / file_mb:.1f} times its {file_mb:.0f} MB beyond importing fairseq"
        print(f"{arguments.split()[0]} {file_name}: {result.seconds:.1f} s, {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", type=Path)
    parser.add_argument("--bert", default="google-bert/bert-base-uncased")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_agreement(args.checkpoint, args.data, temp_directory)
        measure_time_and_memory(args.data, args.bert, temp_directory)


if __name__ == "__main__":
    main()
