"""The result type of `Model.attention`."""

import html
import os

from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.output import atomic_file
from fairseq_plugin.visualization.attention_maps import AttentionMap, HeadSelection, LineAttentionMaps


class LineAttention(LineAttentionMaps):
    """The attention maps of one line, indexed by kind. A notebook displays it as an interactive page."""

    def __getitem__(self, kind: str) -> AttentionMap:
        return self.maps[kind]

    def __repr__(self) -> str:
        shapes = ", ".join(f"{kind} {list(attention_map.weights.shape)}" for kind, attention_map in self.maps.items())
        return f"<attention of {self.text!r}: {shapes}>"

    def _repr_html_(self) -> str | None:
        """Returns the page in an iframe, which isolates its script and styles from the notebook's."""
        from fairseq_plugin.visualization.page import render_page

        if not self.maps:
            return None
        try:
            page = html.escape("".join(render_page([(1, self)], HeadSelection())))
        except InputError as error:
            return f"<p>{html.escape(f'{self!r}: {error}')}</p>"
        style = "width:100%;height:720px;border:0"
        return f'<iframe title="Attention" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def save(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        kind: str | None = None,
        layer: int | None = None,
        head: int | None = None,
    ) -> None:
        """Writes an .html, .png or .npz file, according to the suffix of `path`.

        `kind`, and the 1-based `layer` and `head`, select the initial view of a page or the content of a heatmap.
        """
        from fairseq_plugin.visualization.attention_files import is_attention_file, write_attention

        with atomic_file(path, overwrite, is_attention_file) as temp_path:
            write_attention([self], temp_path, HeadSelection(kind, layer, head))
