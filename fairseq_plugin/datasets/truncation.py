"""--truncate-source. fairseq's own truncation ignores the model's position limit, and reports wrong sizes."""

import numpy as np
import torch
from fairseq.data import BaseWrapperDataset, FairseqDataset, LanguagePairDataset
from torch import Tensor


class TruncatedDataset(BaseWrapperDataset):
    """Cuts each sentence to `max_length` tokens. Its last token, which is </s>, stays."""

    def __init__(self, dataset: FairseqDataset, max_length: int) -> None:
        super().__init__(dataset)
        self.max_length = max_length

    def __getitem__(self, index: int) -> Tensor:
        tokens = self.dataset[index]
        return torch.cat([tokens[:-1][: self.max_length - 1], tokens[-1:]])

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.dataset.sizes, self.max_length)


def truncate_sources(dataset: LanguagePairDataset, max_length: int) -> None:
    """Cuts the sources of `dataset` to `max_length` tokens, </s> included."""
    dataset.src = TruncatedDataset(dataset.src, max_length)
    dataset.src_sizes = dataset.src.sizes
    has_targets = dataset.tgt_sizes is not None
    dataset.sizes = np.column_stack([dataset.src_sizes, dataset.tgt_sizes]) if has_targets else dataset.src_sizes
