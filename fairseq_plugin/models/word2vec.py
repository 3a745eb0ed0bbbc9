"""The fairseq model of word2vec: CBOW and skip-gram."""

from dataclasses import dataclass
from typing import Optional

from torch import Tensor

from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.models.config import TransferConfig, architecture_field, config_field
from fairseq_plugin.nn.config import Word2VecConfig


@dataclass
class NotesWord2VecConfig(TransferConfig):
    encoder_embed_dim: Optional[int] = architecture_field("embedding dimension", 100)
    min_count: Optional[int] = architecture_field("less frequent words are removed from the text, and get no vector", 5)
    window: int = config_field("maximum distance of a context word, on each side", Word2VecConfig.window)
    negative: int = config_field("number of negative samples for each positive pair", Word2VecConfig.negative)


class NotesWord2VecModel(NotesModel):
    family = "word2vec"
    config_class = NotesWord2VecConfig
    presets = {"notes_cbow": {}, "notes_skipgram": {}}
    has_sparse_gradients = False

    def max_positions(self) -> None:
        """Returns None: the input length is unlimited."""

    def forward(self, words: Tensor, lines: Tensor, negatives: Tensor) -> Tensor:
        """Returns the negative-sampling loss of a batch of datasets.word2vec.BlockDataset."""
        is_cbow = self.arch == "notes_cbow"
        return self.network.compute_loss(words, lines, negatives, is_cbow, self.has_sparse_gradients)


NotesWord2VecModel.register_architectures("notes_word2vec_family")
