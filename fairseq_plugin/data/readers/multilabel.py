"""Reads tables in which a text has any number of labels. The labels of an example are its `tags`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from fairseq_plugin.data.readers.corpora import LABEL_COLUMN_NAMES
from fairseq_plugin.data.readers.examples import Example
from fairseq_plugin.data.readers.records import TableRow
from fairseq_plugin.data.readers.tables import Table, TableSchema, format_json_value, normalize_column_name
from fairseq_plugin.text.labels import get_label_key
from fairseq_plugin.text.line_reader import PathLike
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.utils.errors import InputError

DEFAULT_SEPARATORS = ",;|"
INDICATOR_VALUES = {"0": False, "1": True, "false": False, "true": True, "": False}
_QUOTED_LABEL = r"""'([^']*)'|"([^"]*)\""""
_QUOTED_LIST_PATTERN = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED_LABEL})[,\s]*)*[\])}}]")
# Only numbers count as a tuple, since a label such as "(other)" may have parentheses.
_UNQUOTED_LIST_PATTERN = re.compile(r"[\[{]([^\[\]{}]*)[\]}]|\(([-\d.,\s]*)\)|set\(\)")


class LabelListParser:
    """Splits a cell into labels: at a separator, or as a list that JSON, Python or numpy wrote."""

    def __init__(self, separator: str | None) -> None:
        """If `separator` is None, it is whichever of DEFAULT_SEPARATORS the cells contain, which must be only one."""
        if separator == "":
            raise InputError("--label-separator must not be empty")
        self.separator = separator
        self.observed_separators: set[str] = set()

    def parse_labels(self, cell: str) -> list[str]:
        labels = [label for item in self._split_cell(cell.strip()) if (label := normalize_text(item))]
        keys = list(map(get_label_key, labels))
        if len(set(keys)) < len(keys) and set(keys) <= INDICATOR_VALUES.keys():
            raise InputError(
                f"{cell[:70]!r} is a multi-hot vector; list the labels that apply instead, or give each label a column "
                "and pass them all as --label-column A,B,C"
            )
        return list(dict.fromkeys(labels))

    def _split_cell(self, cell: str) -> list[str]:
        if cell.startswith("["):
            try:
                items = json.loads(cell)
            except ValueError, RecursionError:
                pass
            else:
                if any(item is None or isinstance(item, list | dict) for item in items):
                    raise InputError(f"each item of the list {cell[:70]!r} must be a string or a number")
                return list(map(format_json_value, items))
        if _QUOTED_LIST_PATTERN.fullmatch(cell):
            return ["".join(groups) for groups in re.findall(_QUOTED_LABEL, cell)]
        if match := _UNQUOTED_LIST_PATTERN.fullmatch(cell):
            cell = match[1] or match[2] or ""
        if self.separator is not None:
            return cell.split(self.separator)
        if re.fullmatch(r"[\d\s]*", cell):
            return cell.split()
        self.observed_separators.update(separator for separator in DEFAULT_SEPARATORS if separator in cell)
        if len(self.observed_separators) > 1:
            separators = " and ".join(map(repr, sorted(self.observed_separators)))
            raise InputError(
                f"the label column contains {separators}; pass the one between labels as --label-separator"
            )
        return re.split(f"[{DEFAULT_SEPARATORS}]", cell)


def read_multilabel_table(
    path: PathLike, text_columns: Sequence[str], label_columns: Sequence[str], parser: LabelListParser, encoding: str
) -> Iterator[Example]:
    """Yields a table's examples. Each column is a name or a 1-based number.

    A single label column lists the labels of a row. Several are indicator columns: each is named after a label, and
    holds 1 where that label applies.
    """
    has_indicator_columns = len(label_columns) > 1
    if has_indicator_columns and parser.separator is not None:
        raise InputError(
            f"--label-separator does not apply to the indicator columns {','.join(label_columns)}; remove it"
        )
    table = Table(path, encoding)
    schema = table.find_columns([*text_columns, *label_columns], "--text-columns and --label-column", _is_header)
    text_count = len(text_columns)
    label_names = [
        schema.header[column] if selector.isdecimal() and schema.header else normalize_text(selector)
        for selector, column in zip(label_columns, schema.columns[text_count:], strict=True)
    ]
    for line_number, cells in table.iter_rows(schema._replace(list_columns=schema.columns[text_count:])):
        label_cells = cells[text_count:]
        try:
            if has_indicator_columns:
                labels = _parse_indicators(label_cells, label_names)
            else:
                labels = parser.parse_labels(label_cells[0])
        except InputError as error:
            raise table.build_error(line_number, str(error)) from None
        yield Example(table.name, line_number, tuple(cells[:text_count]), tags=tuple(labels))


def flatten_labels(examples: Iterable[Example]) -> Iterator[Example]:
    """Yields a copy of each example for each of its labels, with that label as its `label`."""
    return (example._replace(label=label) for example in examples for label in example.tags)


def _parse_indicators(cells: Sequence[str], label_names: Sequence[str]) -> list[str]:
    labels = []
    for cell, name in zip(cells, label_names, strict=True):
        is_present = INDICATOR_VALUES.get(get_label_key(normalize_text(cell)))
        if is_present is None:
            raise InputError(f"the indicator column {name!r} must hold 0 or 1, got {cell[:70]!r}")
        if is_present:
            labels.append(name)
    return labels


def _is_header(schema: TableSchema, rows: list[TableRow]) -> bool:
    """The first row is a header if its last label cell is unique, and is a common column name or the only word."""
    column = schema.columns[-1]
    first_cell = schema.header[column]
    cells = {normalize_column_name(row[column]) for _, row in rows if len(row) > column}
    is_only_word = _has_word(first_cell) and bool(cells) and not any(map(_has_word, cells))
    return first_cell not in cells and (is_only_word or first_cell in LABEL_COLUMN_NAMES)


def _has_word(cell: str) -> bool:
    return cell not in INDICATOR_VALUES and any(map(str.isalpha, cell))
