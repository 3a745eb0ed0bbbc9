"""The base of the language models with a fixed context window, and the feed-forward one (NNLM; Bengio et al., 2003)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_plugin.nn.autoregressive_decoder import AutoregressiveDecoder
from fairseq_plugin.nn.config import ContextWindowConfig
from fairseq_plugin.nn.incremental_state import RecurrentState
from fairseq_plugin.nn.language_model import LanguageModel
from fairseq_plugin.nn.layout import PackedLayout
from fairseq_plugin.nn.ops.dropout import dropout
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.sequence_module import EncoderOutput
from fairseq_plugin.utils.symbols import EOS, PAD


class ContextWindowDecoder(AutoregressiveDecoder[RecurrentState]):
    """Predicts a token from the `history_length` tokens before it, padded with </s> at the start of a sentence."""

    config_class = ContextWindowConfig
    config: ContextWindowConfig

    @property
    def history_length(self) -> int:
        return max(self.config.order - 1, 1)

    def compute_features(self, histories: Tensor) -> Tensor:
        """Maps the token ids `histories` [N, history_length] to the N rows that `output` takes."""
        raise NotImplementedError

    def decode(self, tokens: Tensor, source: EncoderOutput | None = None) -> tuple[Tensor, PackedLayout]:
        layout = PackedLayout(tokens != PAD)
        padded = F.pad(tokens.masked_fill(~layout.non_padding_mask, EOS), (self.history_length - 1, 0), value=EOS)
        histories = padded.unfold(1, self.history_length, 1).flatten(0, 1)[layout.unpad_indices]
        return self.compute_features(histories), layout

    def init_cache(self, source: EncoderOutput | None, batch_size: int, beam_size: int = 1) -> RecurrentState:
        device = next(self.parameters()).device
        return RecurrentState([torch.full((batch_size, self.history_length), EOS, device=device)], [])

    def decode_step(self, tokens: Tensor, cache: RecurrentState) -> Tensor:
        histories = torch.cat([cache.state[0][:, 1:], tokens[:, None]], dim=1)
        cache.state = [histories]
        cache.position += 1
        return self.compute_features(histories)


class FeedForwardDecoder(ContextWindowDecoder):
    """P(token | history) = softmax(U·tanh(W·C + b)), where C concatenates the embeddings of the history.

    `layers[0]` is W. U is `project`, `norm` and then `output`, so that `output` can be tied to the embedding.
    """

    def __init__(
        self, config: ContextWindowConfig, embed_tokens: nn.Embedding, source_dim: None, tie_output: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList([Linear(self.history_length * config.embed_dim, config.hidden_size)])
        self.project = Linear(config.hidden_size, config.embed_dim)
        self.norm = nn.LayerNorm(config.embed_dim)
        self.output = Linear(config.embed_dim, embed_tokens.num_embeddings)
        if tie_output:
            self.output.weight = embed_tokens.weight

    def compute_features(self, histories: Tensor) -> Tensor:
        dropout_p = self.config.dropout if self.training else 0.0
        embeddings = self.embed_tokens(histories).flatten(1) * self.config.embed_dim**0.5
        hidden = self.layers[0](dropout(embeddings, dropout_p)).tanh()
        return self.norm(self.project(dropout(hidden, dropout_p)))


class FeedForwardLanguageModel(LanguageModel):
    decoder_class = FeedForwardDecoder
