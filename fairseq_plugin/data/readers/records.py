"""Splits the lines of a TSV or CSV file into records. A quoted field may span several lines."""

import csv
import re
from _csv import Reader
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from fairseq_plugin.text.line_reader import MAX_LINE_CHARACTERS

TableRow = tuple[int, list[str]]  # the 1-based number of the row's first line, and its cells
MAX_FIELD_LINES = 1000
_TSV_FIELD_PATTERN = re.compile(r'(?:^|\t)("(?:[^"]|"")*"(?=\t|$)|[^\t]*)')  # quoted or unquoted
_UNCLOSED_FIELD_PATTERN = re.compile(r'"(?:[^"]|"")*+')


def is_quoted(field: str) -> bool:
    return len(field) > 1 and field[0] == field[-1] == '"' and '"' not in field[1:-1].replace('""', "")


def unquote_tsv_field(field: str, are_all_fields_quoted: bool) -> str:
    """A `"` is literal, except in spreadsheet quoting: around every field, or one with a `"`, tab or line break."""
    if is_quoted(field) and (are_all_fields_quoted or re.search('""|[\t\n]', field[1:-1])):
        return field[1:-1].replace('""', '"')
    return field


def split_quoted_tsv_line(line: str) -> list[str]:
    """Splits `line` at each tab that is not inside a quoted field."""
    return _TSV_FIELD_PATTERN.findall(line)


def iter_tsv_records(lines: Iterable[str], column_count: int) -> Iterator[TableRow]:
    """Yields the fields of each record, with their quotes.

    A tab or a line break between quotes belongs to the field only if the record then fits `column_count`, because
    most TSV files use no quoting, and their sentences have unpaired quotation marks.
    """
    remaining_lines = iter(lines)
    lookahead: deque[str] = deque()

    def peek_lines() -> Iterator[str]:
        yield from tuple(lookahead)
        for next_line in remaining_lines:
            lookahead.append(next_line)
            yield next_line

    line_number = 1
    while (line := lookahead.popleft() if lookahead else next(remaining_lines, None)) is not None:
        fields = line.split("\t")
        continuation_count = 0
        if '"' in line and len(fields) > column_count:
            if len(parsed_fields := split_quoted_tsv_line(line)) == column_count:
                fields = parsed_fields
        elif '"' in line and _UNCLOSED_FIELD_PATTERN.fullmatch(fields[-1]):
            fields, continuation_count = _join_continuation_lines(fields, peek_lines(), column_count)
            for _ in range(continuation_count):
                lookahead.popleft()
        yield line_number, fields
        line_number += 1 + continuation_count


def _join_continuation_lines(fields: list[str], next_lines: Iterable[str], column_count: int) -> tuple[list[str], int]:
    """Returns the record that `fields` begins and its number of `next_lines`, or `fields` and 0 if none is valid."""
    record = list(fields)
    for line_count, line in enumerate(islice(next_lines, MAX_FIELD_LINES), 1):
        continuation, *later_fields = line.split("\t")
        record[-1] += "\n" + continuation
        is_closed = is_quoted(record[-1])
        record += later_fields
        if len(record) > column_count or (later_fields and not is_closed):
            break
        if not _UNCLOSED_FIELD_PATTERN.fullmatch(record[-1]):
            return (record, line_count) if is_closed else (fields, 0)
    return fields, 0


def parse_csv_lines(lines: Iterable[str], delimiter: str, strict: bool = True) -> Reader:
    """Returns an RFC 4180 reader of `lines`, which have no line endings."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    return csv.reader((line.replace("\r", " ") + "\n" for line in lines), delimiter=delimiter, strict=strict)


def iter_lenient_csv_records(lines: Sequence[str], delimiter: str) -> Iterator[TableRow]:
    """Yields each record. A line that begins an invalid record, as with a wrong `delimiter`, is a record by itself."""
    index = 0
    while index < len(lines):
        reader = parse_csv_lines(lines[index:], delimiter)
        try:
            record = next(reader)
        except csv.Error:
            reader = parse_csv_lines([lines[index]], delimiter, strict=False)
            record = next(reader)
        yield index + 1, record
        index += reader.line_num
