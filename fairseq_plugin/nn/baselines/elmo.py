"""ELMo (Peters et al., 2018): a forward and a backward LSTM language model that share their token embedding."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from fairseq_plugin.nn.baselines.recurrent import LstmDecoder, RecurrentStack
from fairseq_plugin.nn.config import RecurrentConfig
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.nn.layout import PackedLayout, pad_to_multiple, reverse_sequences
from fairseq_plugin.nn.ops.dropout import dropout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.nn.sequence_module import DEFAULT_HEAD, TAGGING_HEAD, EncoderOutput, build_embedding
from fairseq_plugin.utils.symbols import BOS, EOS, PAD


class ScalarMixHead(nn.Module):
    """A classifier on ELMo's scalar mix γ·Σₖ softmax(s)ₖ·layerₖ, with one ReLU layer. `layer_scores` is s."""

    def __init__(self, config: RecurrentConfig, class_count: int) -> None:
        super().__init__()
        feature_dim = 2 * config.embed_dim
        self.layer_scores = nn.Parameter(torch.zeros(config.layers + 1))
        self.gamma = nn.Parameter(torch.ones(1))
        self.dense = Linear(feature_dim, feature_dim)
        self.output = Linear(feature_dim, class_count, gain=0.1)
        self.dropout_p = config.dropout

    def forward(self, layer_outputs: Tensor, non_padding_mask: Tensor, per_token: bool = False) -> Tensor:
        """Maps `layer_outputs` [L + 1, B, T, 2D] to logits [B, classes] by max pooling, or [N, classes] `per_token`."""
        dropout_p = self.dropout_p if self.training else 0.0
        layer_weights = (self.gamma * self.layer_scores.softmax(0)).to(layer_outputs.dtype)
        mixed = torch.tensordot(layer_weights, layer_outputs, dims=1)
        features = self.dense(dropout(mixed, dropout_p)).relu() * non_padding_mask[..., None]
        return self.output(dropout(features[non_padding_mask] if per_token else features.amax(1), dropout_p))


class Elmo(LanguageModel):
    """`decoder` is the forward language model, which alone scores sentences and predicts next tokens.

    Without `with_lm_head`, both directions are bare RecurrentStacks, which only compute features.
    """

    decoder: LstmDecoder
    backward_decoder: LstmDecoder

    def __init__(self, options: Mapping[str, Any], vocabulary_size: int, with_lm_head: bool = True) -> None:
        nn.Module.__init__(self)  # LanguageModel.__init__ would build only one direction
        # The layers' outputs are summed with the embeddings, so their dimensions must agree.
        config = RecurrentConfig.from_options({**options, "hidden_size": options["decoder_embed_dim"]}, "decoder")
        embedding = build_embedding(vocabulary_size, config.embed_dim)
        if with_lm_head:
            self.decoder = LstmDecoder(config, embedding, source_dim=None, tie_output=True)
            self.backward_decoder = LstmDecoder(config, embedding, source_dim=None, tie_output=True)
            self.backward_decoder.output = self.decoder.output
        else:
            self.decoder = cast(LstmDecoder, RecurrentStack(config, embedding))
            self.backward_decoder = cast(LstmDecoder, RecurrentStack(config, embedding))
        self.classification_heads = nn.ModuleDict()

    def add_classification_head(self, name: str, class_count: int) -> None:
        self.classification_heads[name] = ScalarMixHead(self.decoder.config, class_count)

    def compute_loss(self, tokens: Tensor, target: Tensor, smoothing: float = 0.0) -> LossOutput:
        """Returns the mean loss of both directions. The backward model reads `target`, and predicts `tokens`."""
        tokens = pad_to_multiple(tokens)
        target = pad_to_multiple(target)
        non_padding_mask = tokens != PAD
        lengths = non_padding_mask.sum(1)
        # A PAD in `target` may mark a position that is only context. The token that follows it is then in `tokens`.
        next_tokens = torch.where(non_padding_mask & (target == PAD), tokens.roll(-1, 1), target)
        backward_target = reverse_sequences(tokens.masked_fill(target == PAD, PAD), lengths)
        forward_states, layout = self.decoder.decode(tokens)
        backward_states, _ = self.backward_decoder.decode(reverse_sequences(next_tokens, lengths))
        targets = torch.cat([layout.pack_ids(target), layout.pack_ids(backward_target)])
        total = self.decoder.compute_loss(torch.cat([forward_states, backward_states]), targets, smoothing)
        return LossOutput(total.smoothed_loss / 2, total.nll / 2, None)

    def compute_layer_outputs(self, tokens: Tensor) -> Tensor:
        """Returns [L + 1, B, T, 2D] for right-padded `tokens`: the embedding twice, then both directions per layer."""
        lengths = (tokens != PAD).sum(1)
        tokens = tokens.masked_fill(tokens == BOS, EOS)
        embeddings = self.decoder.embed_tokens(tokens)
        forward_outputs = [embeddings, *self.decoder.run_layers(tokens)]
        reversed_outputs = self.backward_decoder.run_layers(reverse_sequences(tokens, lengths))
        backward_outputs = [embeddings, *(reverse_sequences(output, lengths) for output in reversed_outputs)]
        pairs = zip(forward_outputs, backward_outputs, strict=True)
        return torch.stack([torch.cat(pair, dim=2).to(embeddings.dtype) for pair in pairs])

    def extract_features(self, tokens: Tensor) -> EncoderOutput:
        """Returns the sum of the embedding and all layers' outputs, as packed hidden states [N, 2D]."""
        layout = PackedLayout(tokens != PAD)
        return EncoderOutput(layout.pack(self.compute_layer_outputs(tokens).sum(0)), layout)

    def compute_class_logits(self, tokens: Tensor, head: str = DEFAULT_HEAD) -> Tensor:
        """Returns the logits [B, classes] of the classifier named `head`, for right-padded `tokens` [B, T]."""
        tokens = pad_to_multiple(tokens) if self.training else tokens
        return self.classification_heads[head](self.compute_layer_outputs(tokens), tokens != PAD)

    def compute_tag_logits(self, tokens: Tensor) -> Tensor:
        """Returns the logits [N, classes] of the non-padding `tokens`, in row-major order."""
        tokens = pad_to_multiple(tokens) if self.training else tokens
        layer_outputs = self.compute_layer_outputs(tokens)
        return self.classification_heads[TAGGING_HEAD](layer_outputs, tokens != PAD, per_token=True)
