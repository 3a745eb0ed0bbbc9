"""Recurrent networks: the RNN and LSTM language models, and the LSTM encoder-decoder.

The layers run on right-padded batches [B, T, D], in which padding cannot affect an earlier token.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fairseq_plugin.nn.autoregressive_decoder import AutoregressiveDecoder
from fairseq_plugin.nn.config import RecurrentConfig, TransformerConfig
from fairseq_plugin.nn.incremental_state import RecurrentState
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.nn.layout import BatchLayout, PackedLayout, convert_to_right_padding, reverse_sequences
from fairseq_plugin.nn.ops.dropout import dropout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.sequence_module import CrossAttentionKV, EncoderOutput, SequenceEncoder, SequenceModule
from fairseq_plugin.nn.transformer.attention import MultiheadAttention
from fairseq_plugin.nn.translator import Translator
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import PAD

# One layer's state, as tensors [B, hidden_size]: (h, c) in an LSTM, and (h,) in an RNN. An empty one means zeros.
type LayerState = Sequence[Tensor]


class Lstm(nn.LSTM):
    """One LSTM layer: c ← f·c + i·tanh(Ux + Wh), h ← o·tanh(c). Each gate i, f and o is a separate σ(Ux + Wh)."""

    state_count = 2

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, batch_first=True)

    def run_sequence(self, x: Tensor, state: LayerState = ()) -> Tensor:
        return self(x, tuple(tensor[None].contiguous() for tensor in state) or None)[0]

    def run_step(self, x: Tensor, state: LayerState) -> LayerState:
        return torch.lstm_cell(x, tuple(state), *self.parameters())


class Rnn(nn.RNN):
    """One Elman RNN layer: h ← tanh(Ux + Wh)."""

    state_count = 1

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, batch_first=True)

    def run_sequence(self, x: Tensor, state: LayerState = ()) -> Tensor:
        return self(x, state[0][None].contiguous() if state else None)[0]

    def run_step(self, x: Tensor, state: LayerState) -> LayerState:
        return [torch.rnn_tanh_cell(x, state[0], *self.parameters())]


class BiLstm(nn.Module):
    """One bidirectional layer. The forward LSTM `rightward` and the backward LSTM `leftward` split `hidden_size`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.rightward = Lstm(input_size, hidden_size // 2)
        self.leftward = Lstm(input_size, hidden_size // 2)

    def run_sequence(self, x: Tensor, lengths: Tensor) -> Tensor:
        forward_output = self.rightward.run_sequence(x)
        backward_output = reverse_sequences(self.leftward.run_sequence(reverse_sequences(x, lengths)), lengths)
        return torch.cat([forward_output, backward_output], dim=2)


class RecurrentStack(SequenceModule):
    """A token embedding and `config.layers` layers of `layer_class`."""

    config_class = RecurrentConfig
    config: RecurrentConfig
    layer_class: ClassVar[type[Lstm | Rnn | BiLstm]] = Lstm
    layers: Any  # a ModuleList of `layer_class`, whose element type torch cannot express

    def __init__(self, config: RecurrentConfig, embed_tokens: nn.Embedding) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = embed_tokens
        input_sizes = [config.embed_dim] + [config.hidden_size] * (config.layers - 1)
        self.layers = nn.ModuleList(self.layer_class(input_size, config.hidden_size) for input_size in input_sizes)

    def apply_dropout(self, x: Tensor, next_layer: nn.Module | None = None) -> Tensor:
        """Applies dropout in training mode. The input of `next_layer` follows that layer's mode, not the stack's."""
        return dropout(x, self.config.dropout if (next_layer or self).training else 0.0)

    def embed_inputs(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens) * self.config.embed_dim**0.5

    def run_layers(self, tokens: Tensor, layer_args: Sequence[LayerState | Tensor] | None = None) -> list[Tensor]:
        """Returns each layer's output [B, T, hidden_size] for right-padded `tokens` [B, T].

        `layer_args` holds each layer's initial state or, for a BiLstm, the sequence lengths [B].
        """
        outputs = [self.embed_inputs(tokens)]
        for layer, argument in zip(self.layers, layer_args or [()] * len(self.layers), strict=True):
            outputs.append(layer.run_sequence(self.apply_dropout(outputs[-1], layer), argument))
        return outputs[1:]

    def compute_hidden_states(
        self, tokens: Tensor, layer_args: Sequence[LayerState | Tensor] | None = None
    ) -> tuple[Tensor, PackedLayout]:
        """Returns the last layer's packed output [N, hidden_size], and the layout of `tokens` [B, T].

        Padding may be anywhere, since the order of packed rows does not depend on it.
        """
        layout = right_padded_layout = PackedLayout(tokens != PAD)
        if (layout.non_padding_mask[:, 1:] > layout.non_padding_mask[:, :-1]).any():  # a token follows padding
            tokens = convert_to_right_padding(tokens)
            right_padded_layout = PackedLayout(tokens != PAD)
        return self.apply_dropout(right_padded_layout.pack(self.run_layers(tokens, layer_args)[-1])), layout


class LstmEncoder(RecurrentStack, SequenceEncoder):
    layer_class = BiLstm

    def __init__(self, config: RecurrentConfig, embed_tokens: nn.Embedding) -> None:
        if config.hidden_size % 2:
            raise InputError(
                f"--encoder-hidden-size must be even, got {config.hidden_size}; "
                "the forward and backward LSTMs each have half of it"
            )
        super().__init__(config, embed_tokens)

    @property
    def output_dim(self) -> int:
        return self.config.hidden_size

    def encode(self, tokens: Tensor) -> EncoderOutput:
        lengths = (tokens != PAD).sum(1)
        return EncoderOutput(*self.compute_hidden_states(tokens, [lengths] * len(self.layers)))


def _get_final_encoder_state(source: EncoderOutput) -> Tensor:
    """Returns [B, hidden_size]: the forward LSTM's output at the last token, and the backward LSTM's at the first."""
    lengths = source.layout.non_padding_mask.sum(1)
    ends = lengths.cumsum(0)
    forward_states, backward_states = source.hidden_states.chunk(2, dim=1)
    final_state = torch.cat([forward_states[ends - 1], backward_states[ends - lengths]], dim=1)
    return final_state if source.sentence_indices is None else final_state[source.sentence_indices]


class LstmDecoder(RecurrentStack, AutoregressiveDecoder[RecurrentState]):
    """A recurrent language model or, with `source_dim`, the decoder of a translator.

    In a translator, `bridge` maps the encoder's final state to the initial state. Each output also depends on a context
    vector: cross-attention over the source with `config.attention`, and otherwise the encoder's final state.
    `project` and `norm` map the output to the embedding dimension, so that `output` can be tied to the embedding.
    """

    layer_class: ClassVar[type[Lstm | Rnn]] = Lstm

    def __init__(
        self, config: RecurrentConfig, embed_tokens: nn.Embedding, source_dim: int | None, tie_output: bool
    ) -> None:
        super().__init__(config, embed_tokens)
        hidden_size = config.hidden_size
        context_dim = source_dim or 0
        if source_dim is not None:
            self.bridge = Linear(source_dim, hidden_size, block_count=config.layers * self.layer_class.state_count)
            if config.attention:
                attention_config = TransformerConfig(embed_dim=hidden_size, ffn_embed_dim=1, attention_heads=1)
                self.cross_attn = MultiheadAttention(attention_config, source_dim)
                context_dim = hidden_size
        self.project = Linear(hidden_size + context_dim, config.embed_dim)
        self.norm = nn.LayerNorm(config.embed_dim)
        self.output = Linear(config.embed_dim, embed_tokens.num_embeddings)
        if tie_output:
            self.output.weight = embed_tokens.weight

    def _split_state_by_layer(self, state: Sequence[Tensor]) -> list[LayerState]:
        state_count = self.layer_class.state_count
        return [state[index * state_count : (index + 1) * state_count] for index in range(self.config.layers)]

    def _compute_initial_state(self, encoder_state: Tensor) -> Sequence[Tensor]:
        return self.bridge(encoder_state).tanh().split(self.config.hidden_size, dim=1)

    def _project_output(
        self, hidden: Tensor, layout: BatchLayout, cross_kvs: list[CrossAttentionKV], encoder_state: Tensor | None
    ) -> Tensor:
        """Maps the last layer's `hidden` [N, hidden_size], with its context vector if there is a source, to [N, D]."""
        context = self.cross_attn(hidden, layout, cross_kvs[0]) if cross_kvs else encoder_state
        if context is None:
            return self.norm(self.project(hidden))
        features = torch.cat([hidden.to(context.dtype), context], dim=1)
        return self.apply_dropout(self.norm(self.project(features).tanh()))

    def decode(self, tokens: Tensor, source: EncoderOutput | None = None) -> tuple[Tensor, PackedLayout]:
        if source is None:
            hidden, layout = self.compute_hidden_states(tokens)
            return self._project_output(hidden, layout, [], None), layout
        encoder_state = _get_final_encoder_state(source)
        state = [tensor.to(self.embed_tokens.weight.dtype) for tensor in self._compute_initial_state(encoder_state)]
        hidden, layout = self.compute_hidden_states(tokens, self._split_state_by_layer(state))
        row_encoder_states = None
        if not self.config.attention:
            row_encoder_states = encoder_state.index_select(0, layout.unpad_indices // tokens.shape[1])
        return self._project_output(hidden, layout, self.compute_cross_kv(source), row_encoder_states), layout

    def init_cache(self, source: EncoderOutput | None, batch_size: int, beam_size: int = 1) -> RecurrentState:
        """Returns the initial state of all layers, followed in a translator by the encoder's final state."""
        if source is None:
            zeros = self.embed_tokens.weight.new_zeros(batch_size, self.config.hidden_size)
            return RecurrentState([zeros] * (self.config.layers * self.layer_class.state_count), [])
        encoder_state = _get_final_encoder_state(source)
        state = [*self._compute_initial_state(encoder_state), encoder_state]
        return RecurrentState(state, self.compute_cross_kv(source))

    def decode_step(self, tokens: Tensor, cache: RecurrentState) -> Tensor:
        x = self.embed_inputs(tokens)
        new_state: list[Tensor] = []
        for layer, layer_state in zip(self.layers, self._split_state_by_layer(cache.state), strict=True):
            new_layer_state = layer.run_step(self.apply_dropout(x), layer_state)
            x = new_layer_state[0]
            new_state += new_layer_state
        encoder_state = cache.state[-1] if len(cache.state) > len(new_state) else None
        cache.state = new_state if encoder_state is None else [*new_state, encoder_state]
        cache.position += 1
        return self._project_output(self.apply_dropout(x), cache, cache.cross_kvs, encoder_state)


class RnnDecoder(LstmDecoder):
    layer_class = Rnn


class LstmTranslator(Translator):
    encoder_class = LstmEncoder
    decoder_class = LstmDecoder
    encoder: LstmEncoder
    decoder: LstmDecoder


class LstmLanguageModel(LanguageModel):
    decoder_class = LstmDecoder


class RnnLanguageModel(LanguageModel):
    decoder_class = RnnDecoder
