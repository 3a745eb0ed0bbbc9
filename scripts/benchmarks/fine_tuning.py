"""Compares fine-tuning a pretrained translator with training from scratch, on Multi30k English to German."""

import argparse
import subprocess
import time
from pathlib import Path

import sacrebleu

SUBSET_PAIR_COUNT = 2000
FINE_TUNING_EPOCHS = {"all": 1, "few": 2}
FROM_SCRATCH_EPOCHS = {"all": 10, "few": 60}


def capture_stdout(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def measure_bleu(checkpoint: Path, corpus: Path) -> float:
    translations = capture_stdout(f"fairseq-plugin translate {checkpoint} -t de --input {corpus}/test.en").splitlines()
    return sacrebleu.corpus_bleu(translations, [(corpus / "test.de").read_text("utf-8").splitlines()]).score


def compare_variants(subset: str, checkpoint: Path, corpus: Path, work_directory: Path) -> None:
    """Trains on the files that start with `work_directory / subset`, and prints each variant's test BLEU."""
    prefix = work_directory / subset
    prepare_command = f"fairseq-plugin prepare translation -s en -t de --train {prefix} --valid {corpus}/valid"
    capture_stdout(f"{prepare_command} --vocab-from {checkpoint} --dest {prefix}-pretrained-vocab")
    capture_stdout(f"{prepare_command} --dest {prefix}-new-vocab")
    fine_tuning_flags = (
        f"{prefix}-pretrained-vocab --arch notes_transformer --init-from {checkpoint} "
        f"--max-epoch {FINE_TUNING_EPOCHS[subset]}"
    )
    variant_flags = {
        "full": fine_tuning_flags,
        "frozen": f"{fine_tuning_flags} --freeze-layers 3",
        "scratch": f"{prefix}-new-vocab --arch notes_transformer_tiny --max-epoch {FROM_SCRATCH_EPOCHS[subset]}",
    }
    for variant, flags in variant_flags.items():
        save_dir = work_directory / f"{subset}-{variant}"
        start_time = time.perf_counter()
        capture_stdout(
            f"fairseq-train {flags} --user-dir fairseq_plugin --task notes_translation --disable-validation "
            f"--no-epoch-checkpoints --no-save-optimizer-state --save-dir {save_dir}"
        )
        minutes = (time.perf_counter() - start_time) / 60
        bleu = measure_bleu(save_dir / "checkpoint_last.pt", corpus)
        print(f"{subset} pairs, {variant}: {bleu:.1f} BLEU after {minutes:.1f} min", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="an imported translator")
    parser.add_argument("corpus", type=Path, help="the directory of Multi30k")
    parser.add_argument("work_directory", type=Path, help="a new directory for data and checkpoints")
    args = parser.parse_args()
    args.work_directory.mkdir()
    for language in ("en", "de"):
        lines = (args.corpus / f"train.{language}").read_bytes().splitlines(keepends=True)
        (args.work_directory / f"all.{language}").write_bytes(b"".join(lines))
        (args.work_directory / f"few.{language}").write_bytes(b"".join(lines[:SUBSET_PAIR_COUNT]))
    print(f"as imported: {measure_bleu(args.checkpoint, args.corpus):.1f} BLEU", flush=True)
    for subset in ("all", "few"):
        compare_variants(subset, args.checkpoint, args.corpus, args.work_directory)


if __name__ == "__main__":
    main()
