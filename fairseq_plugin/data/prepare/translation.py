"""`prepare translation` and `prepare text-to-text`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_plugin.data.data_directory import get_raw_text_path, write_dictionary, write_manifest
from fairseq_plugin.data.prepare.binarization import LineFormatters, write_split
from fairseq_plugin.data.prepare.common import PrepareOptions, filter_streams, open_output_directory
from fairseq_plugin.data.prepare.language_pairs import build_parallel_streams
from fairseq_plugin.data.prepare.streams import ExampleStream
from fairseq_plugin.data.prepare.vocabulary_builder import build_vocabularies
from fairseq_plugin.data.readers.input_files import InputFiles
from fairseq_plugin.text.languages import Direction, is_text_to_text
from fairseq_plugin.text.vocabulary import Vocabulary

MAX_TRANSLATION_TOKENS = 1023  # with </s>, this equals the default position limit


def prepare_translation(
    options: PrepareOptions,
    input_files: InputFiles,
    directions: Sequence[Direction],
    columns: Sequence[str],
    weights: Sequence[float],
    keep_all: bool,
    skip_language_check: bool,
) -> None:
    """Writes a data directory from parallel corpora, each a table or a file prefix.

    `columns`, `weights`, `keep_all` and `skip_language_check` are the values of the flags with those names.
    """
    streams = build_parallel_streams(
        options.paths_by_split, directions, weights, columns, options.encoding, input_files, skip_language_check
    )
    with open_output_directory(options, input_files) as output_directory:
        if is_text_to_text(directions[0]):
            streams = filter_streams(streams, input_slice=slice(1), compares_inputs_only=True)
        else:
            streams = filter_streams(streams, input_slice=slice(1), filter_pairs=not keep_all)
        vocabularies = build_vocabularies(streams, options.vocabulary_flags, directions)
        source_vocabulary = vocabularies.source
        target_vocabulary = vocabularies.target or vocabularies.source

        manifest_fields = _build_manifest_fields(streams, directions)
        train_counts: dict[str, np.ndarray] = {}
        for stream in streams:
            token_counts = _write_pair_split(
                output_directory, stream, [source_vocabulary, target_vocabulary], manifest_fields
            )
            if stream.split == "train":
                for language, counts in zip(stream.text_names, token_counts, strict=True):
                    train_counts[language] = counts + train_counts.get(language, 0)
        for language, counts in _sum_counts_by_side(train_counts, directions).items():
            vocabulary = source_vocabulary if language == directions[0][0] else target_vocabulary
            write_dictionary(output_directory / f"dict.{language}.txt", vocabulary.symbols, counts.tolist())
        write_manifest(
            output_directory,
            source_vocabulary.tokenizer,
            target_vocabulary.tokenizer,
            kind="translation",
            **manifest_fields,
        )


def _write_pair_split(
    output_directory: Path, stream: ExampleStream, vocabularies: Sequence[Vocabulary], manifest: Mapping[str, Any]
) -> list[np.ndarray]:
    """Writes the binary files, and the raw text of a validation or test split. Returns each side's token counts."""
    pair = "-".join(stream.text_names)
    split = stream.split
    line_formatters: LineFormatters = {}
    if split != "train":
        source_path = get_raw_text_path(output_directory, manifest, split, stream.text_names, side=0)
        target_path = get_raw_text_path(output_directory, manifest, split, stream.text_names, side=1)
        line_formatters = {source_path: lambda example: example.texts[0], target_path: lambda example: example.texts[1]}
    elif "corpora" in manifest:
        split = manifest["corpora"][stream.corpus_index]["splits"][pair]
    prefixes = [output_directory / f"{split}.{pair}.{language}" for language in stream.text_names]
    get_drop_reason = partial(_get_pair_drop_reason, keeps_long_sources=is_text_to_text(stream.text_names))
    return write_split(stream, vocabularies, prefixes, get_drop_reason, line_formatters)


def _build_manifest_fields(streams: Sequence[ExampleStream], directions: Sequence[Direction]) -> dict[str, Any]:
    """The corpora of one language pair become the splits train, train1 and so on, as fairseq numbers its shards."""
    corpora: dict[int, dict[str, Any]] = {}
    shard_counts = Counter[str]()
    for stream in streams:
        if stream.split == "train":
            pair = "-".join(stream.text_names)
            corpus = corpora.setdefault(stream.corpus_index, {"weight": stream.corpus_weight, "splits": {}})
            corpus["splits"][pair] = f"train{shard_counts[pair] or ''}"
            shard_counts[pair] += 1
    if len(directions) > 1 or len(corpora) > 1:
        return {"languages": directions[0], "directions": directions, "corpora": list(corpora.values())}
    return {"languages": directions[0]}


def _sum_counts_by_side(
    counts_by_language: Mapping[str, np.ndarray], directions: Sequence[Direction]
) -> dict[str, np.ndarray]:
    """Sums, for each language, the token counts of all languages on the same side (source or target) as it.

    A model reads its counts from one language's dictionary per side, which must therefore cover the whole side.
    """
    sides = [set(side) for side in zip(*directions, strict=True)]
    totals = {}
    for language in counts_by_language:
        same_side_languages = set().union(*(side for side in sides if language in side))
        totals[language] = np.sum([counts_by_language[other] for other in same_side_languages], 0)
    return totals


def _get_pair_drop_reason(sentences: Sequence[list[int]], keeps_long_sources: bool) -> str | None:
    """`keeps_long_sources` is for inputs such as articles, which --truncate-source cuts in training."""
    if not all(sentences):
        return "with an empty side"
    if max(map(len, sentences[1:] if keeps_long_sources else sentences)) > MAX_TRANSLATION_TOKENS:
        return f"with over {MAX_TRANSLATION_TOKENS} tokens"
    return None
