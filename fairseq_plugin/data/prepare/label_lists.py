"""Detects multi-label data, in which a cell lists several labels, such as 2,3 or joy|surprise."""

import re
from collections import Counter
from collections.abc import Collection

_SEPARATOR_PATTERN = re.compile(r"\s*[,;|]\s*|(?<=\d) (?=\d)")
_CLASS_ID_PATTERN = re.compile(r"0|[1-9][0-9]*")
_QUARTER_FRACTIONS = {"25", "5", "75"}


def find_label_list(labels: Collection[str]) -> str | None:
    """Returns one of the distinct `labels` that lists several labels, or None if each is one class or one number."""
    parts_by_label = {
        label: [part.strip("'\"") for part in _SEPARATOR_PATTERN.split(label.strip("[]()"))] for label in labels
    }
    lists = {label: parts for label, parts in parts_by_label.items() if len(parts) > 1 and all(parts)}
    if all(re.fullmatch(r"[-+\u2212]?\d+,\d+", label) for label in lists) and _are_numbers(labels, lists.values()):
        return None
    # A class name may contain a comma too, but then its parts do not all recur in other labels.
    part_counts = Counter(part for parts in parts_by_label.values() for part in set(parts))
    for label, parts in lists.items():
        if all(part.isdecimal() or part_counts[part] > 1 for part in parts):
            return label
    return None


def _are_numbers(labels: Collection[str], comma_parts: Collection[list[str]]) -> bool:
    """Whether labels with one comma, split into `comma_parts`, are numbers rather than pairs of class ids."""
    fractions = {fraction for _, fraction in comma_parts}
    return (
        any(first == second for first, second in comma_parts)
        or not all(_CLASS_ID_PATTERN.fullmatch(part) for parts in comma_parts for part in parts)
        or all(len(fraction) >= 3 for fraction in fractions)
        or (len(comma_parts) > 1 and fractions <= _QUARTER_FRACTIONS | {"0"})
        or ("0" in fractions and len(comma_parts) == len(labels))  # whole numbers are written 3,0
    )
