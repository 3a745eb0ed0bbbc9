"""The base class of every network that predicts the next token, in a translator or in a language model."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from fairseq_plugin.nn.layout import PackedLayout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.ops.loss import LossOutput, compute_linear_cross_entropy, compute_rows_per_chunk
from fairseq_plugin.nn.sequence_module import CrossAttentionKV, EncoderOutput, SequenceModule, build_embedding

# A MultiheadAttention. Its package builds on this module, so the class cannot be imported here.
type CrossAttention = Any


class AutoregressiveDecoder[State](SequenceModule):
    """A decoder, which runs on whole sequences (`decode`) or one position at a time (`init_cache`, `decode_step`).

    Subclasses are constructed as `cls(config, embed_tokens, source_dim, tie_output)`. `source_dim` is the encoder's
    output dimension, or None in a language model. `tie_output` ties the output projection to `embed_tokens`.
    `State` is the subclass of IncrementalState that the decoder updates at each step.
    """

    output: Linear  # the output projection: hidden states [N, D] -> logits [N, V]

    @classmethod
    def build_decoder_only(cls, options: Mapping[str, Any], vocabulary_size: int) -> Self:
        """Builds the decoder of a language model from the model's flags."""
        config = cls.config_class.from_options(options, "decoder")
        tie_output = options.get("share_decoder_input_output_embed", True)
        return cls(config, build_embedding(vocabulary_size, config.embed_dim), None, tie_output)

    @property
    def output_size(self) -> int:
        """The target vocabulary size V."""
        return len(self.output.weight)

    def decode(self, tokens: Tensor, source: EncoderOutput | None = None) -> tuple[Tensor, PackedLayout]:
        """Returns the packed hidden states [N, D] at all positions of the padded `tokens` [B, T], and their layout."""
        raise NotImplementedError

    def init_cache(self, source: EncoderOutput | None, batch_size: int, beam_size: int = 1) -> State:
        """Returns the incremental state before the first `decode_step`."""
        raise NotImplementedError

    def decode_step(self, tokens: Tensor, cache: State) -> Tensor:
        """Advances `cache` by each beam's latest token, `tokens` [B·K], and returns the hidden states [B·K, D]."""
        raise NotImplementedError

    def get_cross_attentions(self) -> list[CrossAttention]:
        """Returns the cross-attention modules: one per layer in a Transformer, and at most one in an LSTM decoder."""
        return [module.cross_attn for module in (*self.layers, self) if hasattr(module, "cross_attn")]

    def compute_cross_kv(self, source: EncoderOutput | None) -> list[CrossAttentionKV]:
        """Projects `source` to the keys and values of each cross-attention, once per distinct sentence."""
        if source is None:
            return []
        cross_kvs = [
            attention.compute_cross_kv(source.hidden_states, source.layout) for attention in self.get_cross_attentions()
        ]
        indices = source.sentence_indices
        if indices is None:
            return cross_kvs
        return [
            CrossAttentionKV(key[indices], value[indices], None if mask is None else mask[indices])
            for key, value, mask in cross_kvs
        ]

    def compute_loss(self, hidden_states: Tensor, targets: Tensor, smoothing: float) -> LossOutput:
        """Returns the cross-entropy of `targets` [N] given `hidden_states` [N, D], with label `smoothing`."""
        return compute_linear_cross_entropy(hidden_states, self.output, targets, smoothing)

    def compute_target_log_probs(self, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Returns log P(targets) [N] given `hidden_states` [N, D], with one chunk of logits in memory at a time."""
        chunk_size = compute_rows_per_chunk(hidden_states, self.output_size)
        log_probs = []
        for state_chunk, target_chunk in zip(hidden_states.split(chunk_size), targets.split(chunk_size), strict=True):
            logits = self.output(state_chunk).float()
            log_probs.append(torch.log_softmax(logits, 1, out=logits).gather(1, target_chunk[:, None]))
        return torch.cat(log_probs).squeeze(1)
