"""Parsing of classification and regression labels, and matching of their spelling variants."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

REGRESSION_LABEL = "score"  # the only label of a regressor
_NUMERIC_LABEL_PATTERN = re.compile(r"[-+]?[0-9]{1,15}([.,][0-9]{1,9})?")
_SCORE_PATTERN = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")


def parse_score(label: str) -> float | None:
    """Parses a number with a decimal point or a decimal comma. Returns None if `label` is not a number."""
    normalized = unicodedata.normalize("NFKC", label).replace("\u2212", "-")
    return float(normalized.replace(",", ".")) if _SCORE_PATTERN.fullmatch(normalized) else None


def get_label_key(label: str) -> str:
    """Returns a key that is equal for spelling variants of a label, such as Yes and yes, or 1, 1.0 and 01."""
    if _NUMERIC_LABEL_PATTERN.fullmatch(label):
        return f"{Decimal(label.replace(',', '.')).normalize() + 0:f}"  # + 0 turns -0 into 0
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def is_integer_label(label: str) -> bool:
    """Whether `label` has an integer value. Spreadsheets and data frames write one such label as 1, 1.0 or 01."""
    return bool(_NUMERIC_LABEL_PATTERN.fullmatch(label)) and "." not in get_label_key(label)


def match_labels(labels: Sequence[str], model_labels: Sequence[str]) -> list[int] | None:
    """Returns the index in `model_labels` of each of `labels`, or None if any has no match.

    As in transformers, the integers 0 to N - 1 denote a model's N labels in order.
    """
    if not labels:
        return None
    if set(model_labels) >= set(labels):  # exact matches first: the distinct tags `.` and `...` have equal keys
        return list(map(model_labels.index, labels))
    index_by_key = {get_label_key(label): index for index, label in enumerate(model_labels)}
    keys = list(map(get_label_key, labels))
    if index_by_key.keys() >= set(keys):
        return [index_by_key[key] for key in keys]
    are_class_indices = sorted(keys) == sorted(map(str, range(len(model_labels))))
    if are_class_indices and not any(map(_NUMERIC_LABEL_PATTERN.fullmatch, model_labels)):
        return list(map(int, keys))
    return None


def reorder_labels(model_labels: Sequence[str], labels: list[str]) -> list[str]:
    """Returns `model_labels`, with each label that matches one of `labels` spelled as in `labels`.

    Returns `labels` unchanged unless each of them matches a different model label.
    """
    if not (indices := match_labels(labels, model_labels)):
        return labels
    label_by_index = dict(zip(indices, labels, strict=True))
    if len(label_by_index) != len(labels):
        return labels
    return [label_by_index.get(index, label) for index, label in enumerate(model_labels)]
