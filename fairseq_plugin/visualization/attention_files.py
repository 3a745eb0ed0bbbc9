"""Writes attention weights in the format that the output file's suffix selects."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.visualization.attention_maps import AttentionMap, HeadSelection, LineAttentionMaps
from fairseq_plugin.visualization.heatmap import write_heatmaps
from fairseq_plugin.visualization.page import render_page

OUTPUT_SUFFIXES = ".html", ".png", ".npz"
# Byte strings, one of which is near the start of every file that `write_attention` writes.
_FILE_SIGNATURES = b"<title>Attention", b"Matplotlib", b"coder.npy", b"cross.npy"


def validate_output_suffix(path: Path) -> str:
    """Returns the lower-case suffix of `path`, or raises InputError if it is not a supported format."""
    suffix = path.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise InputError(f"the output file name must end in {', '.join(OUTPUT_SUFFIXES)}, got {path.name!r}")
    return suffix


def is_attention_file(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(1 << 12)
    return any(signature in header for signature in _FILE_SIGNATURES)


def write_attention(lines: Iterable[LineAttentionMaps], path: Path, selection: HeadSelection) -> None:
    """Writes the non-blank `lines` to `path`. They are consumed lazily, so they need not all be in memory."""
    suffix = validate_output_suffix(path)
    numbered_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.maps)
    first = next(numbered_lines, None)
    if first is None:
        raise InputError("the input contains no text; attention needs at least one non-blank line")
    _, first_line = first
    _validate_selection(selection, first_line.maps)
    if suffix == ".html":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(render_page(chain([first], numbered_lines), selection))
        return
    second = next(numbered_lines, None)
    if suffix == ".png":
        if second is not None:
            raise InputError("a .png shows one line, but the input has several; use an .html or .npz output file")
        write_heatmaps(first_line.maps, selection, path)
    elif second is None:
        _write_arrays([first], path, use_line_prefix=False)
    else:
        _write_arrays(chain([first, second], numbered_lines), path, use_line_prefix=True)


def _write_arrays(numbered_lines: Iterable[tuple[int, LineAttentionMaps]], path: Path, use_line_prefix: bool) -> None:
    """Writes the format of numpy.savez incrementally; savez itself needs all arrays in memory."""
    with ZipFile(path, "w") as archive:
        for line_number, line in numbered_lines:
            prefix = f"{line_number}/" if use_line_prefix else ""
            for kind, (weights, queries, keys) in line.maps.items():
                for name, values in (kind, weights), (f"{kind}_queries", queries), (f"{kind}_keys", keys):
                    with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as file:
                        np.save(file, np.asarray(values))


def _validate_selection(selection: HeadSelection, maps: dict[str, AttentionMap]) -> None:
    if selection.kind is not None and selection.kind not in maps:
        raise InputError(f"--kind {selection.kind} is not available for this model; expected {' or '.join(maps)}")
    shapes = [attention_map.weights.shape[:2] for kind, attention_map in maps.items() if selection.includes_kind(kind)]
    layer_count, head_count = np.min(shapes, axis=0)
    for flag, value, max_value in ("--layer", selection.layer, layer_count), ("--head", selection.head, head_count):
        if value is not None and not 1 <= value <= max_value:
            raise InputError(f"{flag} must be in [1, {max_value}], got {value}")
