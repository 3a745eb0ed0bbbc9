"""Reads examples from plain text, parallel files, tables and translation memories."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

from fairseq_plugin.data.readers.examples import Example, format_location
from fairseq_plugin.data.readers.file_formats import FileFormat, detect_file_format, reject_memory
from fairseq_plugin.data.readers.input_files import InputFiles
from fairseq_plugin.data.readers.memories.pairs import read_memory_pairs
from fairseq_plugin.data.readers.pair_schema import AmbiguousColumnsError, find_pair_schema
from fairseq_plugin.data.readers.records import TableRow
from fairseq_plugin.data.readers.tables import Table, TableSchema, normalize_column_name
from fairseq_plugin.text.labels import parse_score
from fairseq_plugin.text.languages import is_same_language_pair
from fairseq_plugin.text.line_reader import PathLike, read_lines
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError, emit_warning

logger = logging.getLogger(__name__)

LABEL_COLUMN_NAMES = set("label labels class classes category categories target sentiment tag tags y score".split())
# A number, possibly malformed, or a missing-value marker such as NaN or #DIV/0!.
_NUMERIC_CELL_PATTERN = re.compile(r"^[\W\d]*$|\d[.,e]-?\d|^-?(nan?|n/a|null|none|inf(inity)?)$|^#.*[!?a]$")


def read_plain_text(path: PathLike, encoding: str) -> Iterator[Example]:
    """Yields one example per line. For a Parquet file, these are the lines of its text column."""
    file_format = detect_file_format(path, encoding)
    reject_memory(path, file_format)
    lines = _read_text_column(path) if file_format == FileFormat.PARQUET else enumerate(read_lines(path, encoding), 1)
    for line_number, line in lines:
        yield Example(str(path), line_number, (line,))


def _read_text_column(path: PathLike) -> Iterator[tuple[int, str]]:
    table = Table(path, "utf-8")
    schema = next(table.iter_header_candidates())
    if "text" not in schema.header and len(schema.header) != 1:
        raise InputError(f"{table.name}: expected one column, or one named text, got {', '.join(schema.header)}")
    column = schema.header.index("text") if "text" in schema.header else 0
    for row_number, (text,) in table.iter_rows(schema._replace(columns=[column])):
        for line in text.rstrip("\n").split("\n"):
            yield row_number, line


def read_parallel_corpus(
    paths: Sequence[PathLike],
    languages: Sequence[str],
    encoding: str,
    columns: Sequence[str] = (),
    allows_references: bool = False,
) -> Iterator[Example]:
    """Yields the sentence pairs of `paths`: one file per language, a translation memory, or a table.

    `columns` and `allows_references` apply to a table. A memory's examples may always have several targets.
    """
    if len(paths) == 2:
        return _read_file_pair(paths, encoding)
    if (file_format := detect_file_format(paths[0], encoding)).is_memory:
        return read_memory_pairs(paths[0], file_format, languages, encoding)
    return read_pair_table(paths[0], languages, encoding, columns, allows_references)


def _read_file_pair(paths: Sequence[PathLike], encoding: str) -> Iterator[Example]:
    pairs = zip_longest(*(read_lines(path, encoding) for path in paths))
    for line_number, pair in enumerate(pairs, 1):
        if None in pair:
            longer_side = 1 - pair.index(None)
            extra_line_has_text = [bool(extra[longer_side].strip()) for extra in chain([pair], pairs)]
            if not any(extra_line_has_text):  # trailing blank lines do not misalign the files
                return
            line_counts = [line_number - 1] * 2
            line_counts[longer_side] += len(extra_line_has_text)
            raise InputError(
                f"{paths[0]} has {line_counts[0]:,} lines but {paths[1]} has {line_counts[1]:,}; "
                "parallel files need one line for each sentence pair"
            )
        yield Example(str(paths[0]), line_number, pair)


def read_pair_table(
    path: PathLike,
    languages: Sequence[str],
    encoding: str,
    columns: Sequence[str] = (),
    allows_references: bool = False,
) -> Iterator[Example]:
    """Yields a table's sentence pairs. The source and target `columns` are inferred from `languages` if empty.

    With `allows_references`, an example may have several targets.
    """
    table = Table(path, encoding)
    schema, language_code_columns = find_pair_schema(table, languages, columns, allows_references)
    text_count = len(schema.columns)
    is_same_pair = functools.cache(lambda codes: is_same_language_pair(codes, languages))
    for line_number, cells in table.iter_rows(schema._replace(columns=[*schema.columns, *language_code_columns])):
        texts = tuple(cells[:text_count])
        if language_code_columns and not is_same_pair(codes := tuple(map(str.strip, cells[text_count:]))):
            if text_count > 2 or not is_same_pair(codes[::-1]):
                raise AmbiguousColumnsError(
                    f"{format_location(table.name, line_number)}: the row's languages are {codes[0]!r} and "
                    f"{codes[1]!r}, not {' and '.join(languages)}. Remove such rows, unless their codes are wrong"
                )
            texts = texts[::-1]
        yield Example(table.name, line_number, texts)


def read_terms(path: PathLike, languages: Sequence[str], encoding: str) -> list[Example]:
    """Reads a glossary, which is a table or a termbase. An example begins with a source term and its target term."""
    with InputFiles() as input_files:
        path = input_files.resolve_file(os.fspath(path))
        if (file_format := detect_file_format(path, encoding)).is_memory:
            return _drop_ambiguous_terms(list(read_memory_pairs(path, file_format, languages, encoding)))
        try:
            return list(read_pair_table(path, languages, encoding))
        except AmbiguousColumnsError as error:  # no flag selects a glossary's columns
            names = " and ".join(languages if all(languages) else ("source", "target"))
            raise InputError(f"{error.reason}; name the two columns of terms {names} in a header row") from None


def _drop_ambiguous_terms(terms: Sequence[Example]) -> list[Example]:
    """A termbase has an entry for each sense of a word such as "bank", and only the context selects the right one."""
    target_by_source: dict[str, str] = {}
    conflict_by_source: dict[str, Example] = {}
    for term in terms:
        source, target = normalize_text(term.texts[0]), " ".join(term.texts[1].split())
        if target_by_source.setdefault(source, target) != target:
            conflict_by_source.setdefault(source, term)
    if conflict_by_source:
        source, term = next(iter(conflict_by_source.items()))
        emit_warning(
            f"{term.location}: {source!r} is both {target_by_source[source]!r} and {term.texts[1]!r}. The glossary "
            f"omits source terms with conflicting entries ({len(conflict_by_source):,} in this file)"
        )
    return [term for term in terms if normalize_text(term.texts[0]) not in conflict_by_source]


def read_labelled_table(
    path: PathLike, text_columns: Sequence[str], label_column: str, encoding: str
) -> Iterator[Example]:
    """Yields a table's labelled examples.

    Each column is a name or a 1-based number. The header is the first row that contains all the names. The
    unlabelled rows of a Parquet file are skipped.
    """
    table = Table(path, encoding)
    schema = table.find_columns([*text_columns, label_column], "--text-columns and --label-column", _is_label_header)
    labelled_count = unlabelled_count = 0
    for line_number, (*texts, raw_label) in table.iter_rows(schema):
        if label := normalize_text(raw_label):
            labelled_count += 1
            yield Example(table.name, line_number, tuple(texts), label)
        elif table.is_parquet:
            unlabelled_count += 1
        else:
            reason = f"the column {label_column!r} is empty; only --label-kind multilabel allows a text with no label"
            raise table.build_error(line_number, reason)
    if unlabelled_count and not labelled_count:
        raise InputError(f"{table.name}: the column {label_column!r} is null or -1 (unlabelled) in every row")
    if unlabelled_count:
        logger.warning("%s: skipped %s rows without a label", table.name, f"{unlabelled_count:,}")


def _is_label_header(schema: TableSchema, rows: list[TableRow]) -> bool:
    """The first row is a header if its label cell is unique, and is a common column name or the only non-number."""
    label_column = schema.columns[-1]
    first_cell = schema.header[label_column]
    labels = {normalize_column_name(row[label_column]) for _, row in rows if len(row) > label_column}
    are_labels_numeric = bool(labels) and None not in map(parse_score, labels)
    is_only_non_number = are_labels_numeric and not _NUMERIC_CELL_PATTERN.search(first_cell)
    return first_cell not in labels and (is_only_non_number or first_cell in LABEL_COLUMN_NAMES)
