"""Prints a multilingual translator's BLEU in each direction, and the off-target translations that py3langid detects.

PREFIX names one text in several languages, such as multi30k/test for test.en, test.de and test.fr.
"""

import argparse
from itertools import permutations

import py3langid

import fairseq_plugin
from fairseq_plugin.evaluation.bleu import build_bleu
from fairseq_plugin.text.line_reader import read_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("prefix")
    parser.add_argument("languages", nargs="+")
    args = parser.parse_args()
    model = fairseq_plugin.load(args.checkpoint)
    texts = {language: list(read_lines(f"{args.prefix}.{language}")) for language in args.languages}
    py3langid.set_languages(args.languages)
    for source_lang, target_lang in permutations(args.languages, 2):
        translations = model.translate(texts[source_lang], source_lang=source_lang, target_lang=target_lang)
        off_target_lines = [line for line in translations if py3langid.classify(line)[0] != target_lang]
        bleu = build_bleu(target_lang).corpus_score(translations, [texts[target_lang]]).score
        summary = f"BLEU {bleu:.1f}; {len(off_target_lines)} of {len(translations):,} in another language"
        print(f"{source_lang}-{target_lang}: {summary}", *off_target_lines[:3], sep="\n  ")


if __name__ == "__main__":
    main()
