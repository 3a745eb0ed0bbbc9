"""Prints the BLEU of the imported t5-small, and of CTranslate2's fp32 conversion, on a third of newstest2014."""

import argparse
import tempfile
from pathlib import Path

import ctranslate2
import sacrebleu
from harness import USER_DIR_FLAG, run_command
from transformers import AutoTokenizer

import fairseq_plugin

MODEL_NAME = "google-t5/t5-small"
BEAM_SIZE = 5
LINE_STRIDE = 3


def translate_with_ctranslate2(sources: list[str], directory: str) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    run_command(f"ct2-transformers-converter --model {MODEL_NAME} --output_dir {directory}/ct2")
    input_ids = tokenizer([f"translate English to French: {line}" for line in sources]).input_ids
    results = ctranslate2.Translator(f"{directory}/ct2", compute_type="float32").translate_batch(
        list(map(tokenizer.convert_ids_to_tokens, input_ids)), beam_size=BEAM_SIZE, max_batch_size=32
    )
    return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]


def copy_subset(input_path: str, output_path: str) -> list[str]:
    lines = Path(input_path).read_text("utf-8").split("\n")[:-1:LINE_STRIDE]
    Path(output_path).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return lines


def compare_bleu(prefix: str, directory: str) -> None:
    sources = copy_subset(f"{prefix}.en", f"{directory}/news.en")
    references = copy_subset(f"{prefix}.fr", f"{directory}/news.fr")

    def print_bleu(name: str, translations: list[str]) -> None:
        print(f"{name}: {sacrebleu.corpus_bleu(translations, [references]).score:.2f}", flush=True)

    checkpoint = f"{directory}/t5.pt"
    run_command(f"fairseq-plugin import {MODEL_NAME} --output {checkpoint}")
    model = fairseq_plugin.load(checkpoint)
    print_bleu("translate", model.translate(sources, BEAM_SIZE, target_lang="fr"))
    print_bleu("translate --fast", model.translate(sources, BEAM_SIZE, fast=True, target_lang="fr"))
    split_flags = " ".join(f"--{split} {directory}/news" for split in ("train", "valid", "test"))
    run_command(
        f"fairseq-plugin prepare translation -s en -t fr {split_flags} --vocab-from {checkpoint} "
        f"--dest {directory}/data"
    )
    result = run_command(
        f"fairseq-generate {directory}/data {USER_DIR_FLAG} --task notes_translation --path {checkpoint} "
        f"--beam {BEAM_SIZE} --quiet"
    )
    print("fairseq-generate:", result.output.splitlines()[-1], flush=True)
    print_bleu("CTranslate2", translate_with_ctranslate2(sources, directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", metavar="PREFIX", help="PREFIX.en and PREFIX.fr hold newstest2014")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        compare_bleu(args.prefix, temp_directory)


if __name__ == "__main__":
    main()
