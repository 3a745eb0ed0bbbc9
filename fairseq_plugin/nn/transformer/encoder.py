"""The Transformer encoder: each token attends to the whole sequence."""

from torch import Tensor

from fairseq_plugin.nn.layout import PackedLayout
from fairseq_plugin.nn.sequence_module import EncoderOutput, SequenceEncoder
from fairseq_plugin.nn.transformer.stack import TransformerStack
from fairseq_plugin.utils.symbols import EOS, PAD


class TransformerEncoder(TransformerStack, SequenceEncoder):
    """A bidirectional stack, constructed as `TransformerEncoder(config, embed_tokens)`."""

    bidirectional = True

    @property
    def output_dim(self) -> int:
        return self.config.embed_dim

    def encode(self, tokens: Tensor, output_mask: Tensor | None = None) -> EncoderOutput:
        """Encodes the padded `tokens` [B, T] as packed hidden states [N, D].

        With `output_mask` [B, T], the hidden states hold only the positions where it is True.
        """
        layout = PackedLayout(tokens != PAD, row_multiple=self.row_multiple)
        segment_ids = None
        if self.config.segments:  # the second sentence of a pair starts after the first </s>
            is_eos = (tokens == EOS).long()
            segment_ids = layout.pack_ids((is_eos.cumsum(1) - is_eos).clamp_(max=self.config.segments - 1))
        x = self.embed_inputs(layout.pack_ids(tokens), layout.positions, segment_ids)  # [N, D]
        selected_rows = None if output_mask is None else layout.get_row_indices(output_mask)
        return EncoderOutput(self.run_layers(x, layout, selected_rows=selected_rows), layout)
