"""The `attention` subcommand."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from fairseq_plugin.cli.runner import load_model, print_lines
from fairseq_plugin.text.line_reader import get_display_name, read_lines
from fairseq_plugin.utils.errors import InputError, LineError
from fairseq_plugin.utils.output import atomic_file

if TYPE_CHECKING:
    from fairseq_plugin.api import LineAttention, Model

MAX_INPUT_LINES = 200


def run_attention(args: Namespace) -> None:
    """Writes the attention weights, and prints each line's translation or, for any other model, its tokens."""
    from fairseq_plugin.visualization.attention_files import is_attention_file, validate_output_suffix, write_attention
    from fairseq_plugin.visualization.attention_maps import HeadSelection

    is_html = validate_output_suffix(args.output) == ".html"
    output_lines: list[str] = []

    def iterate_attention(model: Model, lines: list[str]) -> Iterator[LineAttention]:
        for line_number, line in enumerate(lines, 1):
            try:
                attention = model.attention(line, source_lang=args.source_lang, target_lang=args.target_lang)
            except LineError as error:
                raise LineError(line_number, error.reason) from None
            tokens: list[str] = next((attention_map.keys for attention_map in attention.maps.values()), [])
            output_lines.append(" ".join(tokens) if attention.translation is None else attention.translation)
            yield attention

    with atomic_file(args.output, args.overwrite, is_attention_file, [args.input, args.checkpoint]) as temp_path:
        model = load_model(args)
        lines = list(islice(read_lines(args.input, args.encoding), MAX_INPUT_LINES + 1))
        try:
            _validate_input(model, lines, is_html)
            write_attention(iterate_attention(model, lines), temp_path, HeadSelection(args.kind, args.layer, args.head))
        except LineError as error:
            raise InputError(f"{get_display_name(args.input)}, {error}") from None
    print_lines(output_lines)


def _validate_input(model: Model, lines: list[str], is_html: bool) -> None:
    """Raises the errors that can be detected without running the network."""
    from fairseq_plugin.pipelines.attention import estimate_min_weight_count
    from fairseq_plugin.pipelines.lines import map_nonblank_lines
    from fairseq_plugin.visualization.page import validate_page_size

    if len(lines) > MAX_INPUT_LINES:
        raise InputError(f"attention accepts at most {MAX_INPUT_LINES} lines; split the input into several runs")
    model.attention([])  # raises for a model without attention layers
    weight_counts = map_nonblank_lines(lines, partial(estimate_min_weight_count, model.pipeline))
    if is_html:
        validate_page_size({index + 1: count for index, count in weight_counts.items()})
