"""Heatmaps: for each kind of attention, a grid with a row for each layer and a column for each head."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fairseq_plugin.utils.errors import import_extra
from fairseq_plugin.visualization.attention_maps import AttentionMap, HeadSelection

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

DOTS_PER_INCH = 100
# Sizes in pixels.
MAX_GRID_SIZE = 8000
MIN_LABELED_CELL_SIZE = 7  # token labels would be illegible beside smaller cells
LABEL_MARGIN = 190
TITLE_MARGIN = 70
COLORBAR_MARGIN = 90
COLORBAR_WIDTH = 14
MAX_COLORBAR_HEIGHT = 300


def write_heatmaps(maps: Mapping[str, AttentionMap], selection: HeadSelection, path: Path) -> None:
    """Writes a PNG file of the kinds, layers and heads of `maps` that `selection` includes."""
    figure = import_extra("matplotlib.figure", "pictures").Figure(dpi=DOTS_PER_INCH)
    grids = {
        kind: _HeatmapGrid(attention_map, selection)
        for kind, attention_map in maps.items()
        if selection.includes_kind(kind)
    }
    width = max(grid.width for grid in grids.values()) + 2 * LABEL_MARGIN
    height = sum(grid.height + LABEL_MARGIN + TITLE_MARGIN for grid in grids.values())
    figure.set_size_inches(width / DOTS_PER_INCH, height / DOTS_PER_INCH)
    labels = [label for attention_map in maps.values() for label in attention_map.queries + attention_map.keys]
    font_names = _select_fonts(set("".join(labels)))

    def add_axes(left: int, bottom: int, axes_width: int, axes_height: int) -> Axes:
        return figure.add_axes((left / width, bottom / height, axes_width / width, axes_height / height))

    grid_top = height - TITLE_MARGIN
    for kind, grid in grids.items():
        axes = add_axes(LABEL_MARGIN, grid_top - grid.height, grid.width, grid.height)
        image = grid.draw_cells(axes)
        grid.draw_labels(axes, font_names)
        axes.set_title(f"{kind} attention: each row attends to the columns", pad=24)
        colorbar_left = LABEL_MARGIN + grid.width + COLORBAR_MARGIN
        colorbar_height = min(grid.height, MAX_COLORBAR_HEIGHT)
        figure.colorbar(image, add_axes(colorbar_left, grid_top - colorbar_height, COLORBAR_WIDTH, colorbar_height))
        grid_top -= grid.height + LABEL_MARGIN + TITLE_MARGIN
    figure.savefig(path, format="png", pil_kwargs={"compress_level": 3})


class _HeatmapGrid:
    """The selected heads of one kind of attention, tiled into one matrix with a NaN row or column between heads."""

    def __init__(self, attention_map: AttentionMap, selection: HeadSelection) -> None:
        self.attention_map = attention_map
        layer_count, head_count = attention_map.weights.shape[:2]
        self.layers = list(range(1, layer_count + 1)) if selection.layer is None else [selection.layer]
        self.heads = list(range(1, head_count + 1)) if selection.head is None else [selection.head]
        weights = attention_map.weights[np.ix_(np.subtract(self.layers, 1), np.subtract(self.heads, 1))]
        padded = np.pad(weights, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
        tiled = padded.transpose(0, 2, 1, 3)  # [layers, queries + 1, heads, keys + 1]
        self.cells = tiled.reshape(len(self.layers) * tiled.shape[1], -1)[:-1, :-1]
        max_cell_count = max(self.cells.shape)
        preferred_cell_size = min(max(900 // max_cell_count, 11), 32)
        self.cell_size = min(preferred_cell_size, max(MAX_GRID_SIZE // max_cell_count, 1))
        self.height = self.cells.shape[0] * self.cell_size
        self.width = self.cells.shape[1] * self.cell_size

    def draw_cells(self, axes: Axes) -> ScalarMappable:
        norm = import_extra("matplotlib.colors", "pictures").PowerNorm(0.5, 0, 1)
        image = axes.pcolorfast(self.cells, cmap="Blues", norm=norm)
        axes.set(xticks=[], yticks=[], ylim=(len(self.cells), 0), frame_on=False)
        return image

    def draw_labels(self, axes: Axes, font_names: list[str]) -> None:
        _, queries, keys = self.attention_map
        row_count, column_count = self.cells.shape
        has_token_labels = self.cell_size >= MIN_LABELED_CELL_SIZE
        # Without parse_math=False, a "$" in a token would start a formula.
        draw_token = partial(
            axes.text, fontsize=min(self.cell_size * 0.68, 11), fontfamily=font_names, parse_math=False
        )
        for index, layer in enumerate(self.layers):
            first_row = index * (len(queries) + 1)
            axes.text(column_count + 0.5, first_row + len(queries) / 2, f"layer {layer}", va="center")
            for row, label in enumerate(queries if has_token_labels else [], first_row):
                draw_token(-0.3, row + 0.5, label, ha="right", va="center")
        for index, head in enumerate(self.heads):
            first_column = index * (len(keys) + 1)
            axes.text(first_column + len(keys) / 2, -0.3, f"head {head}", ha="center", va="bottom")
            for column, label in enumerate(keys if has_token_labels else [], first_column):
                draw_token(column + 0.5, row_count + 0.3, label, ha="center", va="top", rotation=90)


def _select_fonts(characters: set[str]) -> list[str]:
    """Returns matplotlib's default font, then installed fonts for the `characters` that it lacks, such as Chinese."""
    font_manager = import_extra("matplotlib.font_manager", "pictures")
    font_names: list[str] = []
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        if characters and font.name not in font_names and "Last Resort" not in font.name:
            get_glyph_index = font_manager.get_font(font.fname).get_char_index
            if covered_characters := {character for character in characters if get_glyph_index(ord(character))}:
                font_names.append(font.name)
                characters = characters - covered_characters
    return font_names
