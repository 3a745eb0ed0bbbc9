"""Prints BLEU as Multi30k papers report it: lowercased, with Moses' punctuation normalizer and tokenizer."""

import argparse

import sacrebleu
from sacremoses import MosesPunctNormalizer, MosesTokenizer

from fairseq_plugin.text.line_reader import read_lines


def tokenize_file(path: str, language: str) -> list[str]:
    normalizer = MosesPunctNormalizer(language)
    tokenizer = MosesTokenizer(language)
    return [tokenizer.tokenize(normalizer.normalize(line.lower()), return_str=True) for line in read_lines(path)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("language", "hypotheses", "references"):
        parser.add_argument(name)
    args = parser.parse_args()
    hypotheses = tokenize_file(args.hypotheses, args.language)
    references = tokenize_file(args.references, args.language)
    print("Lower-cased, Moses-tokenised:", sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none", force=True))


if __name__ == "__main__":
    main()
