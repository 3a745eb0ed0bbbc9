"""Infers which column of a tagged file contains the tags."""

from collections.abc import Sequence
from typing import NamedTuple

from fairseq_plugin.data.readers.corpora import LABEL_COLUMN_NAMES
from fairseq_plugin.text.entities import OUTSIDE_TAG, is_entity_tag
from fairseq_plugin.utils.errors import InputError

TAG_COLUMN_NAMES = {*LABEL_COLUMN_NAMES, "tags", "ner", "ner_tag", "ner_tags", "upos", "pos"}
WORD_COLUMN_NAMES = {"word", "words", "token", "tokens", "text", "form"}
# Syntactic chunks are IOB tags too, and precede the entities in CoNLL-2003.
NOUN_CHUNK_TYPES = {"NP", "NC"}
EMPTY_CELLS = {"-", "_"}


class ConllColumns(NamedTuple):
    """The values of --text-columns and --label-column: 1-based column numbers, column names or JSON keys."""

    word: str | None = None
    tag: str | None = None


def has_entity_tags(tags: Sequence[str]) -> bool:
    """Whether at least half of the `tags` other than O are entity tags."""
    inside_tags = [tag for tag in tags if tag != OUTSIDE_TAG]
    return 2 * sum(map(is_entity_tag, inside_tags)) >= len(inside_tags)


def _is_entity_column(cells: Sequence[str]) -> bool:
    entity_types = {cell[2:] for cell in cells if cell != OUTSIDE_TAG and is_entity_tag(cell)}
    return bool(entity_types) and entity_types.isdisjoint(NOUN_CHUNK_TYPES) and has_entity_tags(cells)


def find_tag_column(
    file_name: str, sentences: Sequence[Sequence[list[str]]], word_column: int, column_names: Sequence[str]
) -> int:
    """Returns the index of the tag column, which is the last unless the names or the content contradict that.

    `sentences` is a sample of rows of equal length. `column_names` is empty if the file does not name its columns.
    """
    columns = list(zip(*(row for rows in sentences for row in rows), strict=True))
    last_column = len(columns) - 1
    if len(columns) == 2:
        return last_column
    entity_columns = [index for index, cells in enumerate(columns) if index > word_column and _is_entity_column(cells)]
    named_columns = [index for index, name in enumerate(column_names) if name in TAG_COLUMN_NAMES]
    if last_column in named_columns or entity_columns == [last_column]:
        return last_column
    if len(named_columns) == 1 and set(entity_columns) <= set(named_columns):
        return named_columns[0]

    if entity_columns:
        reason = f"column {entity_columns[0] + 1} contains entity tags, but is not the last"
    elif named_columns:
        reason = f"the columns are {', '.join(column_names)}"
    elif last_column > word_column + 1 and _is_metadata_column(sentences, last_column):
        reason = f"the last column, {last_column + 1}, is mostly empty or is constant within each sentence"
    else:
        return last_column
    example = (entity_columns or named_columns or [word_column + 1])[0] + 1
    raise InputError(
        f"{file_name}: {reason}; select the tag column with --label-column, such as --label-column {example}"
    )


def _is_metadata_column(sentences: Sequence[Sequence[list[str]]], column: int) -> bool:
    cells = [row[column] for rows in sentences for row in rows]
    if any(map(is_entity_tag, cells)):
        return False
    is_constant = all(len({row[column] for row in rows} - EMPTY_CELLS) <= 1 for rows in sentences)
    return is_constant or 2 * sum(cell in EMPTY_CELLS for cell in cells) > len(cells)
