"""Renders a self-contained HTML page. It is streamed, so only the weights of one line are in memory at a time."""

import base64
import json
import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from itertools import accumulate
from typing import Any

import numpy as np

from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.visualization.attention_maps import HeadSelection, LineAttentionMaps
from fairseq_plugin.visualization.default_view import DefaultViewSelector
from fairseq_plugin.visualization.spans import DisplaySpan
from fairseq_plugin.visualization.tokens import DisplayToken

MAX_PAGE_BYTES = 250_000_000
BYTES_PER_WEIGHT = 2 * 4 / 3  # 16 bits, in base64
WEIGHT_CHUNK_SIZE = 3 << 18  # a multiple of 3, so that base64 pads only the last chunk


def validate_page_size(weight_counts: dict[int, int]) -> None:
    """Raises InputError if a page would exceed `MAX_PAGE_BYTES`. `weight_counts` has lower bounds, by line number."""
    cumulative_sizes = [weight_count * BYTES_PER_WEIGHT for weight_count in accumulate(weight_counts.values())]
    if cumulative_sizes and cumulative_sizes[-1] > MAX_PAGE_BYTES:
        line_number = list(weight_counts)[bisect(cumulative_sizes, MAX_PAGE_BYTES)]
        raise InputError(
            f"the page would be at least {cumulative_sizes[-1] / 1e6:,.0f} MB, and exceeds the size limit of "
            f"{MAX_PAGE_BYTES / 1e6:g} MB at line {line_number}; use fewer or shorter lines, or an .npz output file"
        )


def render_page(numbered_lines: Iterable[tuple[int, LineAttentionMaps]], selection: HeadSelection) -> Iterator[str]:
    """Yields the HTML of the page in chunks. Each of `numbered_lines` has its 1-based line number in the input."""
    yield _read_asset("page.html")
    serialized_lines = []
    weight_counts = {}
    view_selector = DefaultViewSelector(selection)
    for line_number, line in numbered_lines:
        weight_counts[line_number] = sum(attention_map.weights.size for attention_map in line.maps.values())
        validate_page_size(weight_counts)
        for kind, attention_map in line.maps.items():
            yield f'<script id="{line_number}/{kind}" type="text/plain">'
            yield from _encode_weights(attention_map.weights)
            yield "</script>\n"
        serialized_lines.append(_serialize_line(line_number, line))
        view_selector.add_line(line)
    page_data = {
        "lines": serialized_lines,
        "defaultViews": view_selector.get_views_by_kind(),
        "defaultKind": view_selector.get_default_kind(),
    }
    # With "<" escaped, no input text can close the script element.
    escaped_json = json.dumps(page_data).replace("<", "\\u003c")
    yield f'<script id="data" type="application/json">{escaped_json}</script>\n</html>\n'


def _read_asset(name: str) -> str:
    """Returns the text of an asset, with each {{file}} reference replaced by the text of that asset."""
    text = resources.files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")
    return re.sub(r"\{\{([\w.]+)\}\}", lambda match: _read_asset(match[1]), text)


def _encode_weights(weights: np.ndarray) -> Iterator[str]:
    """Yields base64 of the weights' square roots in 16-bit fixed point, which keeps small weights precise."""
    flat_weights = weights.reshape(-1)
    for start in range(0, flat_weights.size, WEIGHT_CHUNK_SIZE):
        quantized = np.round(np.sqrt(flat_weights[start : start + WEIGHT_CHUNK_SIZE]) * 0xFFFF).astype("<u2")
        yield base64.b64encode(quantized).decode()


def _serialize_line(line_number: int, line: LineAttentionMaps) -> dict[str, Any]:
    maps = {
        kind: {
            "weightsId": f"{line_number}/{kind}",
            "layerCount": weights.shape[0],
            "headCount": weights.shape[1],
            "queries": _serialize_tokens(line.axis_tokens[kind][0], queries),
            "keys": _serialize_tokens(line.axis_tokens[kind][1], keys),
        }
        for kind, (weights, queries, keys) in line.maps.items()
    }
    spans = [span._asdict() for span in line.spans or [DisplaySpan(line.text)]]
    return {"number": line_number, "spans": spans, "translation": line.translation, "maps": maps}


def _serialize_tokens(tokens: Sequence[DisplayToken], labels: Sequence[str]) -> list[dict[str, Any]]:
    """`labels` come from the `AttentionMap`, where the user may have edited them."""
    return [token._replace(label=label)._asdict() for token, label in zip(tokens, labels, strict=True)]
