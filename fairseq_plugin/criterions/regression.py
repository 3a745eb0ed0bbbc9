"""`notes_score_loss`: the squared error of a standardized score, with Spearman's and Pearson's correlation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging.meters import MetersDict
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_plugin.criterions.classification import compute_sentence_logits
from fairseq_plugin.criterions.cross_entropy import sum_logged_values
from fairseq_plugin.evaluation.correlation import compute_correlations

SCORE_TABLE_PREFIX = "_scores_"  # followed by the split's size; fairseq does not print a key that starts with "_"


@register_criterion("notes_score_loss", dataclass=FairseqDataclass)
class NotesScoreLoss(FairseqCriterion):
    def forward(
        self, model: BaseFairseqModel, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        predictions = compute_sentence_logits(self.task, model, sample)[:, 0]
        target = sample["target"].flatten().float()
        loss = F.mse_loss(predictions, target, reduction="sum")
        logging_output = {
            "loss": loss.detach(),
            "ntokens": sample["ntokens"],
            "nsentences": len(target),
            "sample_size": len(target),
        }
        if not self.training:
            # fairseq can only sum what batches log, so each batch fills its examples' columns of one table. The rows
            # are the prediction, the target and the number of occurrences.
            split_size = sample["split_size"]
            table = predictions.new_zeros(3, split_size)
            table[:, sample["id"]] = torch.stack([predictions, target, torch.ones_like(target)])
            logging_output[f"{SCORE_TABLE_PREFIX}{split_size}"] = table
        return loss, len(target), logging_output

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        sample_size = sum_logged_values(logging_outputs, "sample_size")
        loss = sum_logged_values(logging_outputs, "loss") / max(sample_size, 1)
        metrics.log_scalar("loss", loss, sample_size, round=3)
        for key in logging_outputs[0]:
            if key.startswith(SCORE_TABLE_PREFIX):
                metrics.log_scalar(key, sum(output[key].cpu() for output in logging_outputs))
                for name in ("spearman", "pearson"):
                    metrics.log_derived(name, partial(_derive_correlation, name, key))

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def _derive_correlation(name: str, table_key: str, meters: MetersDict) -> float:
    prediction_sums, target_sums, counts = meters[table_key].sum.numpy()
    is_scored = counts > 0
    predictions = prediction_sums[is_scored] / counts[is_scored]
    targets = target_sums[is_scored] / counts[is_scored]
    return round(compute_correlations(predictions, targets)[name], 2)
