"""The base class of the tasks with one dictionary."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Optional

import numpy as np
import torch
from fairseq.data import ConcatDataset, Dictionary, FairseqDataset, data_utils
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_plugin.datasets.monolingual import FlatCorpus
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.models.config import ConfigSection
from fairseq_plugin.tasks.base import FastDictionary, NotesTask, NotesTaskConfig
from fairseq_plugin.utils.errors import InputError
from fairseq_plugin.utils.symbols import MASK_SYMBOL


@dataclass
class MonolingualConfig(NotesTaskConfig):
    data: Optional[str] = field(
        default=None, metadata={"help": "data directory, or a colon-separated list used round-robin over the epochs"}
    )


class MonolingualTask(NotesTask):
    dictionary_file: ClassVar[str] = "dict.txt"
    requires_mask_token: ClassVar[bool] = False

    def __init__(self, cfg: MonolingualConfig) -> None:
        super().__init__(cfg)
        self.dictionary: Dictionary = FastDictionary()
        self.position_limit = 0  # the model's max_positions(), once it is built
        dictionary_path = self.data_directories[0] / self.dictionary_file
        if dictionary_path.is_file():
            self.dictionary = self.load_dictionary(str(dictionary_path))
            if self.requires_mask_token:
                self.dictionary.add_symbol(MASK_SYMBOL, n=0)
            self.vocabularies = NotesModel.read_vocabularies(self)

    @property
    def source_dictionary(self) -> Dictionary:
        return self.dictionary

    @property
    def target_dictionary(self) -> Dictionary:
        return self.dictionary

    def build_model(self, cfg: ConfigSection, from_checkpoint: bool = False) -> NotesModel:
        model = super().build_model(cfg, from_checkpoint)
        self.position_limit = model.max_positions()
        return model

    def get_data_directory(self, split: str, epoch: int) -> Path:
        """Returns the directory to read `split` from: round-robin by `epoch` for training, and otherwise the first."""
        return self.data_directories[(epoch - 1) % len(self.data_directories) if split == self.cfg.train_subset else 0]

    def load_binarized_dataset(self, prefix: Path, combine: bool = False) -> FairseqDataset:
        """Loads `prefix`.bin and .idx. With `combine`, appends the numbered shards, such as train1 and train2."""
        dataset = data_utils.load_indexed_dataset(str(prefix), self.dictionary, combine=combine)
        if dataset is None:
            raise InputError(f"{self.cfg.data} has no {prefix.name} split")
        return dataset

    def load_flat_corpus(self, prefix: Path, combine: bool = False) -> FlatCorpus:
        """Loads a split like `load_binarized_dataset`, as one array of tokens."""
        dataset = self.load_binarized_dataset(prefix, combine)
        line_sizes = np.array(dataset.sizes, dtype=np.int64)
        if not (line_sizes > 1).any():
            raise InputError(f"the {prefix.name} split of {prefix.parent} contains no text")
        shards = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
        token_arrays = [_read_flat_tokens(shard) for shard in shards]
        return FlatCorpus(token_arrays[0] if len(token_arrays) == 1 else np.concatenate(token_arrays), line_sizes)


def _read_flat_tokens(dataset: FairseqDataset) -> np.ndarray:
    if isinstance(dataset, MMapIndexedDataset):
        return np.asarray(np.memmap(f"{dataset._path}.bin", dataset._index.dtype, "r"))
    return torch.cat([dataset[index] for index in range(len(dataset))]).numpy()
