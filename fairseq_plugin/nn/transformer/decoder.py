"""The Transformer decoder: each token attends to itself and earlier tokens, and in a translator also to the source."""

from torch import Tensor, nn

from fairseq_plugin.nn.autoregressive_decoder import AutoregressiveDecoder
from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.layout import PackedLayout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.sequence_module import EncoderOutput
from fairseq_plugin.nn.transformer.cache import KeyValueCache
from fairseq_plugin.nn.transformer.stack import TransformerStack
from fairseq_plugin.utils.symbols import PAD


class TransformerDecoder(TransformerStack, AutoregressiveDecoder[KeyValueCache]):
    """A causal stack and the output projection `output` (lm_head): P(next token) = softmax(output(hidden state)).

    `source_dim` is the encoder's output dimension, or None for a decoder-only model without cross-attention.
    `tie_output` ties the output projection to `embed_tokens`.
    """

    def __init__(
        self, config: TransformerConfig, embed_tokens: nn.Embedding, source_dim: int | None, tie_output: bool
    ) -> None:
        super().__init__(config, embed_tokens, source_dim)
        has_bias = not config.no_output_bias if source_dim is None else config.output_bias
        self.output = Linear(config.embed_dim, embed_tokens.num_embeddings, bias=has_bias)
        if tie_output:
            self.output.weight = embed_tokens.weight
            # A new stack is close to the identity, so tied embeddings would predict the input token with certainty.
            # Unlearning that can collapse a post-norm model. Alternating signs in the last norm's gain prevent it.
            last_norm = self.final_norm or getattr(self.layers[-1], "feed_forward_norm", None)
            gain = getattr(last_norm, "weight", None)  # a registered layer or norm may have none
            if gain is not None and gain.shape == (config.embed_dim,):
                gain.data[1::2] *= -1

    def decode(
        self, tokens: Tensor, source: EncoderOutput | None = None, causal: bool = True
    ) -> tuple[Tensor, PackedLayout]:
        """Returns the packed hidden states [N, D] at all positions of the padded `tokens` [B, T], and their layout."""
        layout = PackedLayout(tokens != PAD, causal, self.row_multiple)
        x = self.embed_inputs(layout.pack_ids(tokens), layout.positions)  # [N, D]
        return self.run_layers(x, layout, self.compute_cross_kv(source)), layout

    def init_cache(self, source: EncoderOutput | None, batch_size: int, beam_size: int = 1) -> KeyValueCache:
        """Returns an empty KV cache, which also holds the cross-attention keys and values of `source`."""
        cross_kvs = self.compute_cross_kv(source)
        like = cross_kvs[0].key if cross_kvs else self.embed_tokens.weight
        return KeyValueCache(self.config, batch_size, beam_size, cross_kvs, like)

    def decode_step(self, tokens: Tensor, cache: KeyValueCache) -> Tensor:
        """Advances `cache` by each beam's latest token, `tokens` [B·K], and returns the hidden states [B·K, D]."""
        x = self.embed_inputs(tokens, cache.position)  # [B·K, D]
        kv_cache_updates = cache.begin_step(len(tokens))
        return self.run_layers(x, cache, cache.cross_kvs, kv_cache_updates)  # the cache is also the step's layout
