"""Reads test sets with the readers of `prepare`.

Every model class imports this module, so the readers are imported inside the functions.
"""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from fairseq_plugin.data.readers.examples import Example
from fairseq_plugin.text.languages import Direction
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError, LineError

if TYPE_CHECKING:
    from fairseq_plugin.data.readers.input_files import InputFiles
    from fairseq_plugin.data.readers.tables import Table

logger = logging.getLogger(__name__)

type EvaluationPaths = PathLike | Sequence[PathLike]  # several paths form one test set
type ColumnSelector = str | int | Sequence[str | int] | None  # names or 1-based numbers: "a,b", 2 or ["a", 2]
MAX_PREVIEW_LENGTH = 70
_ID_COLUMN_PATTERN = re.compile(r"|index|idx|(.*[ _#])?id\d*")


def read_parallel_test_set(
    test: EvaluationPaths,
    languages: Direction,
    is_multilingual: bool,
    columns: ColumnSelector,
    encoding: str,
    skip_language_check: bool = False,
) -> list[Example]:
    """Reads examples whose texts are a source and its references.

    If `is_multilingual`, a table named fr-en.tsv also serves en-fr.
    """
    from fairseq_plugin.data.prepare.language_check import check_corpus_languages
    from fairseq_plugin.data.prepare.language_pairs import find_corpora
    from fairseq_plugin.data.readers.corpora import read_parallel_corpus

    if not all(languages):
        raise InputError("the checkpoint does not record its languages; pass --source-lang and --target-lang")
    directions = [languages, languages[::-1]] if is_multilingual and not columns else [languages]

    def read_corpus(path: str, input_files: InputFiles) -> list[Example]:
        files, language_order, is_swapped = find_corpora(path, directions, encoding, input_files)[languages]
        examples = list(read_parallel_corpus(files, language_order, encoding, _parse_columns(columns), not is_swapped))
        if is_swapped:
            examples = [example._replace(texts=example.texts[::-1]) for example in examples]
        if not skip_language_check:
            check_corpus_languages(examples, files, languages, encoding)
        return examples

    return _read_examples(test, read_corpus, languages)


def read_monolingual_test_set(test: EvaluationPaths, encoding: str) -> list[str]:
    """Reads the lines of plain text files."""
    from fairseq_plugin.data.readers.corpora import read_plain_text

    def read_file(path: str, input_files: InputFiles) -> Iterable[Example]:
        return read_plain_text(input_files.resolve_file(path), encoding)

    return [example.texts[0] for example in _read_examples(test, read_file, ["text"])]


def read_labelled_test_set(
    test: EvaluationPaths,
    accepted_text_counts: Sequence[int],
    text_columns: ColumnSelector,
    label_column: ColumnSelector,
    encoding: str,
) -> list[Example]:
    """Reads labelled tables. `accepted_text_counts` holds the numbers of text columns that the model can read."""
    from fairseq_plugin.data.readers.corpora import read_labelled_table
    from fairseq_plugin.data.readers.tables import Table

    text_names, label_names = _parse_labelled_columns(text_columns, label_column, accepted_text_counts)
    user_columns = [*text_names, *label_names]

    def read_table(path: str, input_files: InputFiles) -> Iterator[Example]:
        columns = user_columns or _infer_columns(Table(input_files.resolve_file(path), encoding), accepted_text_counts)
        return read_labelled_table(input_files.resolve_file(path), columns[:-1], columns[-1], encoding)

    return _read_examples(test, read_table, ["text", "second text"])


def read_multilabel_test_set(
    test: EvaluationPaths,
    accepted_text_counts: Sequence[int],
    labels: Sequence[str],
    text_columns: ColumnSelector,
    label_column: ColumnSelector,
    label_separator: str | None,
    encoding: str,
) -> list[Example]:
    """Reads multi-label tables. If a header names all the model's `labels`, those are its indicator columns."""
    from fairseq_plugin.data.readers.multilabel import LabelListParser, read_multilabel_table
    from fairseq_plugin.data.readers.tables import Table, normalize_column_name

    user_columns = _parse_labelled_columns(text_columns, label_column, accepted_text_counts, is_multilabel=True)
    parser = LabelListParser(label_separator)

    def infer_columns(table: Table) -> tuple[list[str], list[str]]:
        indicator_names = set(map(normalize_column_name, labels))
        for schema in table.iter_header_candidates():
            text_names = _list_text_columns(schema.header, indicator_names)
            if len(labels) > 1 and indicator_names <= set(schema.header) and len(text_names) in accepted_text_counts:
                return text_names, list(labels)
        columns = _infer_columns(table, accepted_text_counts)
        return columns[:-1], columns[-1:]

    def read_table(path: str, input_files: InputFiles) -> Iterator[Example]:
        columns = user_columns if user_columns[0] else infer_columns(Table(input_files.resolve_file(path), encoding))
        return read_multilabel_table(input_files.resolve_file(path), *columns, parser, encoding)

    return _read_examples(test, read_table, ["text", "second text"])


def _parse_labelled_columns(
    text_columns: ColumnSelector,
    label_column: ColumnSelector,
    accepted_text_counts: Sequence[int],
    is_multilabel: bool = False,
) -> tuple[list[str], list[str]]:
    """Returns the user's text columns and label columns. Both are empty, or neither is."""
    text_names = _parse_columns(text_columns)
    label_names = _parse_columns(label_column)
    is_label_count_valid = len(label_names) == 1 or (is_multilabel and bool(label_names))
    if (text_names or label_names) and (len(text_names) not in accepted_text_counts or not is_label_count_valid):
        raise InputError(
            f"this model requires {' or '.join(map(str, accepted_text_counts))} --text-columns and 1 --label-column, "
            f"got {len(text_names)} and {len(label_names)}"
        )
    return text_names, label_names


def read_tagged_test_set(
    test: EvaluationPaths,
    word_column: ColumnSelector,
    tag_column: ColumnSelector,
    accepted_tags: Sequence[str],
    encoding: str,
) -> list[Example]:
    """Reads CoNLL, CoNLL-U, JSON Lines or Parquet files."""
    from fairseq_plugin.data.readers import conll
    from fairseq_plugin.data.readers.tag_columns import ConllColumns

    columns = ConllColumns(*(",".join(_parse_columns(column)) or None for column in (word_column, tag_column)))

    def read_file(path: str, input_files: InputFiles) -> Iterable[Example]:
        return conll.read_tagged_sentences(input_files.resolve_file(path), encoding, columns, accepted_tags)

    return _read_examples(test, read_file, ["text"])


def _infer_columns(table: Table, accepted_text_counts: Sequence[int]) -> list[str]:
    """Returns the text columns and then the label column, if the table is unambiguous."""
    from fairseq_plugin.data.readers.corpora import LABEL_COLUMN_NAMES

    for schema in table.iter_header_candidates():
        label_names = [name for name in schema.header if name in LABEL_COLUMN_NAMES]
        text_names = _list_text_columns(schema.header, label_names)
        if len(label_names) == 1 and len(text_names) in accepted_text_counts:
            return [*text_names, *label_names]
    if not table.has_records:
        column_count = len(table.peek_rows(table.detect_delimiter())[0][1])
        if column_count - 1 in accepted_text_counts:
            return [str(index + 1) for index in range(column_count)]
    raise InputError(f"{table.name}: cannot infer the text and label columns; pass --text-columns and --label-column")


def _list_text_columns(header: Sequence[str], label_names: Collection[str]) -> list[str]:
    return [name for name in header if name not in label_names and not _ID_COLUMN_PATTERN.fullmatch(name)]


def _parse_columns(columns: ColumnSelector) -> list[str]:
    if columns is None:
        return []
    return str(columns).split(",") if isinstance(columns, str | int) else list(map(str, columns))


def _read_examples(
    test: EvaluationPaths, read_file: Callable[[str, InputFiles], Iterable[Example]], field_names: Sequence[str]
) -> list[Example]:
    """Concatenates the examples of each path, and logs its first one with `field_names` as the names of its texts."""
    from fairseq_plugin.data.readers.input_files import InputFiles

    paths = cast(list[PathLike], list(test) if isinstance(test, list | tuple) else [test])
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"test must be a path or a non-empty list of paths, got {test!r:.70}")
    examples: list[Example] = []
    with InputFiles() as input_files:
        for path in paths:
            file_examples = list(read_file(os.fspath(path), input_files))
            first_example = next(
                (example for example in file_examples if all(map(normalize_text, example.texts[:2]))), None
            )
            if first_example is None:
                raise InputError(f"{os.fspath(path)} has no example with non-blank text; pass another file as --test")
            _log_preview(first_example, field_names)
            examples += file_examples
    return examples


def _log_preview(example: Example, field_names: Sequence[str]) -> None:
    texts = (normalize_text(text)[:MAX_PREVIEW_LENGTH] for text in example.texts)
    fields = list(zip(field_names, texts, strict=False))
    if example.label:
        fields.append(("label", example.label))
    if example.tags:
        fields.append(("tags", " ".join(example.tags)[:MAX_PREVIEW_LENGTH]))
    logger.info("%s reads as %s", example.location, ", ".join(f"{name} {text!r}" for name, text in fields))


@contextmanager
def annotate_error_locations(examples: Sequence[Example]) -> Iterator[None]:
    """Converts a LineError about the nth of `examples` to an InputError that names that example's file and line."""
    try:
        yield
    except LineError as error:
        raise InputError(f"{examples[error.line - 1].location}: {error.reason}") from None
