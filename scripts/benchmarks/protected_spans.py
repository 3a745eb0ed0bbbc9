"""Measures the translation pipeline's overhead on plain text, and how well it preserves placeholders and inline tags.

PAIRS is a table or a file prefix. In each pair that has NAME on both sides, it is replaced by a placeholder or tagged.

With --changes FILE, it instead counts the lines that the pipeline changes from --as-is, compares chrF on them, and
writes them to FILE for reading. PAIRS may then be a .conll file, which has no references.
"""

import argparse
import random
import re
import statistics
import time
import warnings
from pathlib import Path

import sacrebleu

import fairseq_plugin
from fairseq_plugin.api import TranslationModel
from fairseq_plugin.data.readers.conll import ConllColumns, read_tagged_sentences
from fairseq_plugin.data.readers.corpora import read_parallel_corpus
from fairseq_plugin.data.readers.input_files import find_parallel_files

SPAN_TEMPLATES = "{name}", "%s", "<b>NAME</b>"


def compute_bleu(translations: list[str], references: list[str]) -> float:
    return sacrebleu.corpus_bleu(translations, [references]).score


def measure_overhead(model: TranslationModel, pairs: list[tuple[str, ...]], round_count: int) -> None:
    """Prints BLEU and the median time with and without `as_is`."""
    sources, references = map(list, zip(*pairs, strict=True))
    scores = {as_is: compute_bleu(model.translate(sources, as_is=as_is), references) for as_is in (False, True)}
    durations: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(round_count):
        for as_is in (False, True):
            start_time = time.perf_counter()
            model.translate(sources, as_is=as_is)
            durations[as_is].append(time.perf_counter() - start_time)
    for as_is, suffix in ((False, ""), (True, " with --as-is")):
        timing = f", {statistics.median(durations[as_is]):.3f} s" if round_count else ""
        print(f"{len(sources)} lines{suffix}: BLEU {scores[as_is]:.2f}{timing}")


def measure_span_preservation(model: TranslationModel, pairs: list[tuple[str, ...]], name: str) -> None:
    """Prints BLEU and the number of intact spans, with each of SPAN_TEMPLATES substituted for `name`."""
    name_pattern = re.compile(rf"\b{re.escape(name)}\b")
    pairs = [pair for pair in pairs if all(map(name_pattern.search, pair))]
    if not pairs:
        return
    sources, references = map(list, zip(*pairs, strict=True))
    print(f"{len(pairs)} lines with {name}: BLEU {compute_bleu(model.translate(sources), references):.2f}")
    for template in SPAN_TEMPLATES:
        span = template.replace("NAME", name)
        inputs = [name_pattern.sub(span, source) for source in sources]
        translations = model.translate(inputs)
        span_count = sum(line.count(span) for line in inputs)
        intact_count = sum(
            min(line.count(span), translation.count(span))
            for line, translation in zip(inputs, translations, strict=True)
        )
        plain_translations = [re.sub("</?b>", "", translation.replace(span, name)) for translation in translations]
        bleu = compute_bleu(plain_translations, references)
        print(f"  as {span}: BLEU {bleu:.2f}; {intact_count} of {span_count} intact")


def compare_with_as_is(model: TranslationModel, rows: list[tuple[str, ...]], languages: list[str], path: Path) -> None:
    """Writes the source, both translations and any reference of each changed line to `path`, and prints a summary."""
    sources = [row[0] for row in rows]
    as_is_outputs, outputs = (
        model.translate(sources, source_lang=languages[0], target_lang=languages[1], as_is=as_is)
        for as_is in (True, False)
    )
    changes = [
        (source, as_is_output, output, *references)
        for (source, *references), as_is_output, output in zip(rows, as_is_outputs, outputs, strict=True)
        if output != as_is_output
    ]
    path.write_text("".join("\t".join(change) + "\n" for change in changes), encoding="utf-8")
    print(f"{len(changes)} of {len(rows)} lines differ from --as-is")
    if changes and len(rows[0]) > 1:
        _, *systems, references = zip(*changes, strict=True)
        as_is_chrf, chrf = (sacrebleu.corpus_chrf(system, [references]).score for system in systems)
        print(f"chrF on those lines: {chrf:.2f}, and {as_is_chrf:.2f} with --as-is")


def read_rows(path: str, languages: list[str]) -> list[tuple[str, ...]]:
    """Returns each source with its reference, or alone if `path` is a CoNLL file."""
    if path.endswith(".conll"):
        return [example.texts[:1] for example in read_tagged_sentences(path, "utf-8", ConllColumns())]
    return [example.texts for example in read_parallel_corpus(find_parallel_files(path, languages), languages, "utf-8")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("pairs", metavar="PAIRS")
    parser.add_argument("--names", nargs="*", default=["Tom"], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--changes", type=Path, metavar="FILE")
    parser.add_argument("--languages", nargs=2, metavar=("SOURCE", "TARGET"), help="the direction, for --changes")
    parser.add_argument("--swap", action="store_true", help="the table's first column is the target")
    parser.add_argument("--sample", type=int, metavar="N", help="use N random lines")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fast", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    model = fairseq_plugin.load(args.checkpoint, fast=args.fast)
    languages = args.languages or model.vocabularies.languages
    pairs = (
        [row[::-1] for row in read_rows(args.pairs, languages[::-1])] if args.swap else read_rows(args.pairs, languages)
    )
    if args.sample:
        pairs = random.Random(args.seed).sample(pairs, min(args.sample, len(pairs)))
    if args.changes:
        compare_with_as_is(model, pairs, languages, args.changes)
        return
    measure_overhead(model, pairs, args.rounds)
    for name in args.names:
        measure_span_preservation(model, pairs, name)


if __name__ == "__main__":
    main()
