"""`notes_negative_sampling`: word2vec's loss, which the model computes, averaged over the words after subsampling."""

import math
from typing import Any

from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_plugin.criterions.cross_entropy import sum_logged_values


@register_criterion("notes_negative_sampling", dataclass=FairseqDataclass)
class NotesNegativeSampling(FairseqCriterion):
    def forward(
        self, model: BaseFairseqModel, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        loss = model(**sample["net_input"])
        sample_size = max(sample["word_count"], 1)
        logging_output = {
            "loss": loss.detach(),
            "ntokens": sample["ntokens"],
            "nsentences": sample["nsentences"],
            "sample_size": sample_size,
        }
        return loss, sample_size, logging_output

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        sample_size = sum_logged_values(logging_outputs, "sample_size")
        loss = sum_logged_values(logging_outputs, "loss") / max(sample_size, 1) / math.log(2)
        metrics.log_scalar("loss", loss, sample_size, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
