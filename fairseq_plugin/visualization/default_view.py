"""Selects the kind, layer and head that a page shows initially, where the user has not specified them."""

import numpy as np

from fairseq_plugin.visualization.attention_maps import HeadSelection, LineAttentionMaps


class DefaultViewSelector:
    """Cross-attention defaults to the layer with the sharpest alignment, and any other kind to its first head."""

    def __init__(self, selection: HeadSelection) -> None:
        self.selection = selection
        self.head_counts: dict[str, int] = {}  # by kind
        self.alignment_scores: list[np.ndarray] = []  # [layers] for each line

    def add_line(self, line: LineAttentionMaps) -> None:
        self.head_counts = {kind: attention_map.weights.shape[1] for kind, attention_map in line.maps.items()}
        if "cross" in line.maps:
            self.alignment_scores.append(_compute_alignment_scores(line))

    def get_default_kind(self) -> str:
        return self.selection.kind or ("cross" if "cross" in self.head_counts else next(iter(self.head_counts)))

    def get_views_by_kind(self) -> dict[str, dict[str, int | str]]:
        return {kind: self._select_view(kind) for kind in self.head_counts}

    def _select_view(self, kind: str) -> dict[str, int | str]:
        layer = int(np.sum(self.alignment_scores, axis=0).argmax()) + 1 if kind == "cross" else 1
        # The mean of a layer's heads is a more reliable alignment than any single head.
        head: int | str = "mean" if kind == "cross" and self.head_counts[kind] > 1 else 1
        if not self.selection.includes_kind(kind):
            return {"layer": layer, "head": head}
        return {"layer": self.selection.layer or layer, "head": self.selection.head or head}


def _compute_alignment_scores(line: LineAttentionMaps) -> np.ndarray:
    """Scores, as [layers], how close the head-averaged cross-attention is to a one-to-one alignment.

    Each source token contributes its maximum weight minus its mean weight. A layer therefore scores low if its
    attention is diffuse, and also if all its queries attend to the same token.
    """
    queries, keys = line.axis_tokens["cross"]
    query_mask = [not token.is_special for token in queries]
    key_mask = [not token.is_special for token in keys]
    weights = line.maps["cross"].weights.mean(1)[:, query_mask][:, :, key_mask]
    return (weights.max(1, initial=0) - weights.sum(1) / max(sum(query_mask), 1)).sum(1)
