"""Sentence pairs from several corpora or directions as one dataset, with temperature-based sampling."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import ConcatDataset, LanguagePairDataset

from fairseq_plugin.data.data_directory import get_stored_pair_name, read_manifest
from fairseq_plugin.datasets.collation import PairBatchItems, collate_pairs, to_id_array
from fairseq_plugin.text.languages import Direction
from fairseq_plugin.utils.errors import InputError


class MixtureComponent(NamedTuple):
    """One direction of one corpus."""

    direction: Direction
    dataset: LanguagePairDataset
    sampling_weight: float


def load_mixture_components(
    data_directory: Path,
    split: str,
    directions: Sequence[Direction],
    temperature: float,
    load_dataset: Callable[[str, Direction], LanguagePairDataset],
) -> list[MixtureComponent]:
    """Calls `load_dataset(stored_split, direction)` for each of `directions` in each corpus of `split`.

    The weight of a corpus is divided among its directions in proportion to size ** (1 / `temperature`).
    """
    manifest = read_manifest(data_directory)
    pair_names = {direction: get_stored_pair_name(manifest, direction) for direction in directions}
    corpora = manifest.get("corpora") if split == "train" else None
    if not corpora:
        splits = {name: split for name in pair_names.values() if any(data_directory.glob(f"{split}.{name}.*"))}
        corpora = [{"weight": 1, "splits": splits}]

    components = []
    for corpus in corpora:
        datasets = {
            direction: load_dataset(corpus["splits"][pair_name], direction)
            for direction, pair_name in pair_names.items()
            if pair_name in corpus["splits"]
        }
        scaled_sizes = {direction: len(dataset) ** (1 / temperature) for direction, dataset in datasets.items()}
        for direction, dataset in datasets.items():
            sampling_weight = corpus["weight"] * scaled_sizes[direction] / sum(scaled_sizes.values())
            components.append(MixtureComponent(direction, dataset, sampling_weight))
    if not components:
        raise InputError(f"{data_directory} has no {split} split")
    return components


class Mixture(LanguagePairDataset):
    """The concatenation of `components`. A batch lists the direction of each row in `net_input["directions"]`."""

    __getitems__ = staticmethod(to_id_array)

    def __init__(self, components: Sequence[MixtureComponent]) -> None:
        first_dataset = components[0].dataset
        source = ConcatDataset([component.dataset.src for component in components])
        target = ConcatDataset([component.dataset.tgt for component in components])
        super().__init__(
            source,
            source.sizes,
            first_dataset.src_dict,
            target,
            target.sizes,
            first_dataset.tgt_dict,
            left_pad_source=first_dataset.left_pad_source,
            left_pad_target=first_dataset.left_pad_target,
        )
        self.components = components
        self.end_ids = np.cumsum([len(component.dataset) for component in components])

    def get_component_indices(self, ids: np.ndarray) -> np.ndarray:
        return self.end_ids.searchsorted(ids, "right")

    def sort_by_length(self, ids: np.ndarray) -> np.ndarray:
        """Sorts `ids` stably by source length, and then by target length."""
        return ids[np.lexsort((self.tgt_sizes[ids], self.src_sizes[ids]))]

    def collater(self, items: PairBatchItems, pad_to_length: dict[str, int] | None = None) -> dict[str, Any]:
        if batch := collate_pairs(self, items):
            component_indices = self.get_component_indices(batch["id"].numpy()).tolist()
            batch["net_input"]["directions"] = [self.components[index].direction for index in component_indices]
        return batch


class ValidationMixture(Mixture):
    """Yields every pair once, in batches that each have a single direction."""

    def ordered_indices(self) -> np.ndarray:
        return self.sort_by_length(np.arange(len(self)))

    def batch_by_size(self, indices: np.ndarray, *args: object, **kwargs: object) -> list[np.ndarray]:
        component_indices = self.get_component_indices(indices)
        batches = []
        for component_index in np.unique(component_indices):
            batches.extend(super().batch_by_size(indices[component_indices == component_index], *args, **kwargs))
        return batches


class TrainingMixture(Mixture):
    """An epoch has as many pairs as all components together, divided among them by their sampling weights.

    Each component is read as a sequence of random permutations, and an epoch continues where the previous one stopped.
    So no pair repeats before all have been read, and an epoch depends only on its number, as resuming requires.
    """

    can_reuse_epoch_itr_across_epochs = False
    epoch = 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def ordered_indices(self) -> np.ndarray:
        seed = np.random.randint(1 << 31)  # fairseq has seeded numpy with --seed
        pairs_per_weight = len(self) / sum(component.sampling_weight for component in self.components)
        sampled_ids = []
        for component_index, component in enumerate(self.components):
            size = len(component.dataset)
            start_id = self.end_ids[component_index] - size
            # This epoch's range within the component's sequence of permutations.
            start = round((self.epoch - 1) * component.sampling_weight * pairs_per_weight)
            end = round(self.epoch * component.sampling_weight * pairs_per_weight)
            for pass_index in range(start // size, end // size + 1):
                permutation = np.random.default_rng([seed, component_index, pass_index]).permutation(size)
                offset = pass_index * size
                sampled_ids.append(start_id + permutation[max(start - offset, 0) : end - offset])
        return self.sort_by_length(np.random.default_rng([seed, self.epoch]).permutation(np.concatenate(sampled_ids)))
