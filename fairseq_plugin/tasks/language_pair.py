"""The data side of `notes_translation`: its directions, datasets and augmentation."""

import logging
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Optional, Self

from fairseq import utils
from fairseq.data import Dictionary, FairseqDataset, LanguagePairDataset
from fairseq.models import BaseFairseqModel
from fairseq.tasks.translation import TranslationConfig, TranslationTask, load_langpair_dataset
from omegaconf import DictConfig
from torch import Tensor

from fairseq_plugin.data.data_directory import get_raw_text_path, read_manifest
from fairseq_plugin.datasets.augmentation import PairAugmenter
from fairseq_plugin.datasets.collation import install_fast_collater
from fairseq_plugin.datasets.mixture import TrainingMixture, ValidationMixture, load_mixture_components
from fairseq_plugin.datasets.truncation import truncate_sources
from fairseq_plugin.generation.generator import Sample
from fairseq_plugin.models.config import config_field
from fairseq_plugin.models.translator import NotesTranslator
from fairseq_plugin.tasks.base import FastDictionary, NotesTask, NotesTaskConfig
from fairseq_plugin.text.languages import Direction, is_text_to_text, parse_directions
from fairseq_plugin.text.line_reader import read_lines
from fairseq_plugin.training.directions import select_directions
from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass
class PairTaskConfig(NotesTaskConfig, TranslationConfig):
    upsample_primary: int = config_field("upsampling factor of the train split, relative to train1, train2, ...", 1)
    lang_pairs: Optional[str] = config_field(
        "the directions of the data directory to train, such as fr-en,en-fr (default: all)"
    )
    pair_temperature: float = config_field(
        "sampling temperature of the directions: 1 is proportional to size, and more upsamples the small ones", 2.0
    )
    subword_dropout: float = config_field(
        "BPE-dropout: the probability that training splits a piece into the two it was merged from", 0.0
    )
    both_ways_epochs: int = config_field("swap source and target in half of the pairs for the first N epochs", 0)


class PairTask(NotesTask, TranslationTask):
    def __init__(self, cfg: PairTaskConfig, src_dict: Dictionary, tgt_dict: Dictionary) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        has_dictionaries = len(src_dict) > src_dict.nspecial
        # Empty unless the run has several directions.
        self.directions = parse_directions(cfg.lang_pairs) if cfg.lang_pairs and has_dictionaries else []
        self.raw_references: dict[FairseqDataset, list[str]] = {}
        self.augmenter: PairAugmenter | None = None
        self.models: list[BaseFairseqModel] = []  # for their position limits, which depend on the loaded metadata

    @classmethod
    def setup_task(cls, cfg: PairTaskConfig, **kwargs: Any) -> Self:
        data_directory = Path(utils.split_paths(cfg.data or ".")[0])
        directions = []
        if any(data_directory.glob("dict.*.txt")):
            directions = select_directions(data_directory, cfg.source_lang, cfg.target_lang, cfg.lang_pairs)
        if not directions:  # a checkpoint will fill the dictionaries
            return cls(cfg, FastDictionary(), FastDictionary())
        cfg.source_lang, cfg.target_lang = directions[0]
        is_multilingual = len(directions) > 1 and (cfg.lang_pairs or not cfg.decoded_with)
        cfg.lang_pairs = ",".join(map("-".join, directions)) if is_multilingual else None
        return super().setup_task(cfg, **kwargs)

    def build_model(self, cfg: DictConfig | Namespace, from_checkpoint: bool = False) -> BaseFairseqModel:
        self.models.append(super().build_model(cfg, from_checkpoint))
        return self.models[-1]

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any) -> None:
        if self.cfg.source_lang is None:
            raise InputError(
                f"{self.cfg.data} is not a translation data directory; create one with fairseq-plugin prepare"
            )
        is_train_split = split == self.cfg.train_subset
        data_directory = self.data_directories[(epoch - 1) % len(self.data_directories) if is_train_split else 0]
        manifest = read_manifest(data_directory)
        directions = self.directions or [(self.cfg.source_lang, self.cfg.target_lang)]
        mixes_corpora = split == "train" and len(manifest.get("corpora", ())) > 1 and self.is_training
        if self.directions or mixes_corpora:
            if self.cfg.load_alignments or self.cfg.num_batch_buckets or self.cfg.upsample_primary != 1:
                raise InputError(
                    "--load-alignments, --num-batch-buckets and --upsample-primary "
                    "require a single corpus and direction"
                )
            load_pairs = partial(self._load_pair_dataset, data_directory)
            components = load_mixture_components(
                data_directory, split, directions, self.cfg.pair_temperature, load_pairs
            )
            self.datasets[split] = TrainingMixture(components) if is_train_split else ValidationMixture(components)
            directions = [component.direction for component in components]
        else:
            try:
                self.datasets[split] = self._load_pair_dataset(data_directory, split, directions[0], combine)
            except FileNotFoundError:
                raise InputError(f"{self.cfg.data} has no {split} split") from None
            install_fast_collater(self.datasets[split])
        paths = (get_raw_text_path(data_directory, manifest, split, direction, side=1) for direction in directions)
        references = [line for path in paths if path.is_file() for line in read_lines(path)]
        if len(references) == len(self.datasets[split]):
            self.raw_references[self.datasets[split]] = references

    def _load_pair_dataset(
        self, data_directory: Path, split: str, direction: Direction, combine: bool = False
    ) -> LanguagePairDataset:
        cfg = self.cfg
        source_language, target_language = direction
        dataset = load_langpair_dataset(
            data_directory,
            split,
            src=source_language,
            src_dict=self.src_dict,
            tgt=target_language,
            tgt_dict=self.tgt_dict,
            combine=combine,
            dataset_impl=cfg.dataset_impl,
            upsample_primary=cfg.upsample_primary,
            left_pad_source=cfg.left_pad_source,
            left_pad_target=cfg.left_pad_target,
            max_source_positions=cfg.max_source_positions,
            max_target_positions=cfg.max_target_positions,
            load_alignments=cfg.load_alignments,
            num_buckets=cfg.num_batch_buckets,
            shuffle=split != "test",
            pad_to_multiple=cfg.required_seq_len_multiple,
        )
        if cfg.truncate_source or (self.is_training and is_text_to_text(direction)):
            self._limit_source_lengths(dataset, split)
        return dataset

    def _limit_source_lengths(self, dataset: LanguagePairDataset, split: str) -> None:
        """Truncates the sources that exceed the position limit. Without --truncate-source, they raise InputError."""
        cfg = self.cfg
        max_length = min([cfg.max_source_positions, *(model.max_positions()[0] for model in self.models)])
        if not (long_count := int((dataset.src_sizes > max_length).sum())):
            return
        description = f"{long_count:,} of the {len(dataset):,} inputs of the {split} split exceed {max_length} tokens"
        if not cfg.truncate_source:
            raise InputError(f"{description}, which is the position limit; pass --truncate-source")
        if cfg.load_alignments or cfg.num_batch_buckets:
            raise InputError(
                f"{description}, and --truncate-source conflicts with --load-alignments and --num-batch-buckets"
            )
        logger.warning("%s, and are truncated", description)
        truncate_sources(dataset, max_length)

    def augment_batch(self, sample: Sample, model: NotesTranslator) -> Sample:
        """Applies --subword-dropout and --both-ways-epochs to a training batch."""
        if self.train_iterator is None:
            return sample
        self.augmenter = self.augmenter or PairAugmenter(self.cfg, model)
        return self.augmenter.augment_batch(sample, self.train_iterator.epoch)

    def train_step(self, sample: Sample, model: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, int, dict[str, Any]]:
        return super().train_step(self.augment_batch(sample, model), model, *args, **kwargs)
