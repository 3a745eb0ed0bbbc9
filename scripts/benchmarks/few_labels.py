"""Compares fine-tuning a pretrained BERT with training from scratch, on 200 labelled sentences."""

import argparse
import random
import re
import tempfile
from pathlib import Path

from harness import USER_DIR_FLAG, quote_path, run_command

from fairseq_plugin.text.line_reader import read_lines

EPOCH_COUNT = 6
EXAMPLE_COUNT = 200
VARIANT_FLAGS = {
    "from scratch": "",
    "frozen, all 12 layers": "--init-from {checkpoint} --freeze-layers 12",
    "frozen, lowest 8": "--init-from {checkpoint} --freeze-layers 8",
    "fine-tuned": "--init-from {checkpoint}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the directory of SST-2's train.tsv and valid.tsv")
    args = parser.parse_args()
    header, *rows = read_lines(args.corpus / "train.tsv")
    with tempfile.TemporaryDirectory() as temp_directory:
        train_path = Path(temp_directory, "train.tsv")
        train_path.write_text("\n".join([header, *random.Random(1).sample(rows, EXAMPLE_COUNT)]), encoding="utf-8")
        checkpoint = f"{temp_directory}/bert.pt"
        run_command(f"fairseq-plugin import google-bert/bert-base-uncased --output {checkpoint}")
        run_command(
            f"fairseq-plugin prepare classification --train {train_path} --valid {quote_path(args.corpus)}/valid.tsv "
            f"--text-columns sentence --label-column label --vocab-from {checkpoint} --dest {temp_directory}/data"
        )
        print("| | validation accuracy | training, s | whole command, s |\n|---|---|---|---|")
        for name, flags in VARIANT_FLAGS.items():
            result = run_command(
                f"fairseq-train {temp_directory}/data {USER_DIR_FLAG} --task notes_classification "
                f"--arch notes_bert_base --max-epoch {EPOCH_COUNT} --validate-interval {EPOCH_COUNT} --no-save "
                f"--save-dir {temp_directory}/model {flags.format(checkpoint=checkpoint)}"
            )
            accuracy = re.findall(r"valid on .*?\| accuracy (\S+)", result.output)[-1]
            training_seconds = sum(map(float, re.findall(r"\| train \|.*train_wall (\S+)", result.output)))
            print(f"| {name} | {accuracy} | {training_seconds:.0f} | {result.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
