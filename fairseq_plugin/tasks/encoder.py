"""The base class of masked language modeling and the labelled tasks: one encoder input, and no search."""

from collections.abc import Sequence

from torch import Tensor

from fairseq_plugin.datasets.monolingual import ExampleDataset
from fairseq_plugin.generation.encoder import BatchPrediction, EncoderGenerator
from fairseq_plugin.generation.generator import Sample
from fairseq_plugin.models.base import NotesModel
from fairseq_plugin.models.config import ConfigSection
from fairseq_plugin.tasks.monolingual import MonolingualTask
from fairseq_plugin.utils.errors import InputError


def get_single_model(models: Sequence[NotesModel]) -> NotesModel:
    """Returns the only element of `models`. Raises InputError for an ensemble."""
    if len(models) > 1:
        raise InputError(
            f"this task does not support ensembles, but --path has {len(models)} checkpoints; "
            "merge them with fairseq-plugin average"
        )
    return models[0]


class EncoderTask(MonolingualTask):
    scorer_name = "notes_accuracy"
    requires_mask_token = True

    def predict_batch(self, model: NotesModel, sample: Sample) -> BatchPrediction:
        """Returns one hypothesis for each row of `sample` and, if it has targets, the scorer's context entries."""
        raise NotImplementedError

    def build_dataset_for_inference(
        self, src_tokens: list[Tensor], src_lengths: list[int], **unused: object
    ) -> ExampleDataset:
        return ExampleDataset(src_lengths, lambda index: (src_tokens[index], None))

    def build_generator(self, models: Sequence[NotesModel], args: ConfigSection, **unused: object) -> EncoderGenerator:
        get_single_model(models)
        return EncoderGenerator(self.predict_batch, self.scorer_context)
