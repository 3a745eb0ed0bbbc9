"""The attention weights of one line, for every kind of attention, layer and head."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fairseq_plugin.visualization.spans import DisplaySpan
from fairseq_plugin.visualization.tokens import DisplayToken

AxisTokens = tuple[list[DisplayToken], list[DisplayToken]]  # the queries and the keys


class AttentionMap(NamedTuple):
    weights: np.ndarray  # [layers, heads, queries, keys]; each row sums to 1
    queries: list[str]
    keys: list[str]


class HeadSelection(NamedTuple):
    """The initial view of a page, or the content of a heatmap. Layers and heads are 1-based; None is unspecified."""

    kind: str | None = None
    layer: int | None = None
    head: int | None = None

    def includes_kind(self, kind: str) -> bool:
        return self.kind in (None, kind)


@dataclass(repr=False)
class LineAttentionMaps:
    """The keys of `maps` and `axis_tokens` are the model's kinds of attention: "encoder", "decoder" or "cross"."""

    text: str
    maps: dict[str, AttentionMap]
    translation: str | None = None
    axis_tokens: dict[str, AxisTokens] = field(default_factory=dict)
    spans: list[DisplaySpan] = field(default_factory=list)  # a partition of `text`, for a translation model

    def add_map(self, kind: str, weights: np.ndarray, queries: list[DisplayToken], keys: list[DisplayToken]) -> None:
        """Adds the [layers, heads, queries, keys] `weights` of one kind of attention."""
        self.maps[kind] = AttentionMap(weights, [token.label for token in queries], [token.label for token in keys])
        self.axis_tokens[kind] = queries, keys
