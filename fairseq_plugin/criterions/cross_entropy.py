"""`notes_cross_entropy`: fairseq's label-smoothed cross-entropy, which the model fuses with its output projection."""

import math
from dataclasses import dataclass, field
from typing import Any

from fairseq import metrics, utils
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from omegaconf import II
from torch import Tensor

from fairseq_plugin.utils.symbols import PAD


@dataclass
class NotesCrossEntropyConfig(FairseqDataclass):
    label_smoothing: float = field(
        default=0.0, metadata={"help": "label smoothing: the probability mass moved from the target to other classes"}
    )
    sentence_avg: bool = II("optimization.sentence_avg")


def sum_logged_values(logging_outputs: list[dict[str, Any]], key: str) -> float:
    """Sums `key` over the `logging_outputs` of several batches or workers. A missing key counts as 0."""
    return float(sum(output.get(key, 0) for output in logging_outputs))


@register_criterion("notes_cross_entropy", dataclass=NotesCrossEntropyConfig)
class NotesCrossEntropy(FairseqCriterion):
    def __init__(self, task: FairseqTask, label_smoothing: float, sentence_avg: bool) -> None:
        super().__init__(task)
        self.label_smoothing = label_smoothing
        self.sentence_avg = sentence_avg

    def forward(
        self, model: BaseFairseqModel, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        counts = self.compute_sample_counts(sample)
        smoothed_loss, nll, correct_count = model(
            **sample["net_input"], target=sample["target"], label_smoothing=self.label_smoothing
        )
        logging_output = {"loss": smoothed_loss.detach(), "nll_loss": nll, **counts}
        if correct_count is not None:
            logging_output["correct"] = correct_count
        return smoothed_loss, counts["sample_size"], logging_output

    def compute_sample_counts(self, sample: dict[str, Any]) -> dict[str, int]:
        """Returns the counts in the logging output of the batch `sample`. "sample_size" normalizes the gradient."""
        target_count = int((sample["target"] != PAD).sum())
        sentence_count = len(sample["target"])
        return {
            "targets": target_count,
            "ntokens": sample["ntokens"],
            "nsentences": sentence_count,
            "sample_size": sentence_count if self.sentence_avg else target_count,
        }

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        target_count = sum_logged_values(logging_outputs, "targets")
        for key, count in (("loss", sum_logged_values(logging_outputs, "sample_size")), ("nll_loss", target_count)):
            metrics.log_scalar(
                key, sum_logged_values(logging_outputs, key) / max(count, 1) / math.log(2), count, round=3
            )
        metrics.log_derived("ppl", lambda meters: utils.get_perplexity(meters["nll_loss"].avg))
        if any("correct" in output for output in logging_outputs):
            accuracy = 100 * sum_logged_values(logging_outputs, "correct") / max(target_count, 1)
            metrics.log_scalar("accuracy", accuracy, target_count, round=2)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
