"""The fairseq model of the n-gram baseline. The first training step counts the corpus; later steps have no effect."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Optional

import numpy as np
import torch
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks import FairseqTask
from torch import Tensor

from fairseq_plugin.models.adapters import ModelOutput
from fairseq_plugin.models.config import ModelOptions, architecture_field
from fairseq_plugin.models.language_models import NotesLanguageModel
from fairseq_plugin.nn.baselines.ngram import SMOOTHINGS
from fairseq_plugin.nn.config import ContextWindowConfig
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.text.vocabulary import Vocabularies, is_text_symbol
from fairseq_plugin.utils.symbols import EOS, UNK


@dataclass
class NotesNgramConfig(FairseqDataclass):
    order: Optional[int] = architecture_field("predict each token from the N - 1 preceding ones", 5)
    smoothing: Optional[ChoiceEnum(list(SMOOTHINGS))] = architecture_field(  # type: ignore[valid-type]
        "smoothing method, which assigns probability to unseen n-grams", ContextWindowConfig.smoothing
    )


def _load_training_tokens(task: FairseqTask) -> np.ndarray:
    if hasattr(task, "load_training_tokens"):
        return task.load_training_tokens()
    *_, dataset = task.datasets.values()  # upstream fairseq's task loads the training split last
    return torch.cat([dataset[index]["target"] for index in range(len(dataset))]).numpy()


class NotesNgramModel(NotesLanguageModel):
    family = "ngram"
    config_class = NotesNgramConfig
    presets = {"notes_ngram": {}}

    def __init__(self, arch: str, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> None:
        super().__init__(arch, options, vocabularies, task)
        # None once the corpus has been counted.
        self.load_training_tokens: Callable[[], np.ndarray] | None = partial(_load_training_tokens, task)

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput | LossOutput:
        if self.training and torch.is_grad_enabled() and self.load_training_tokens is not None:
            excluded_ids = [
                token_id
                for token_id, symbol in enumerate(self.vocabularies.source.symbols)
                if not is_text_symbol(symbol) and token_id not in (EOS, UNK)
            ]
            self.decoder.fit(self.load_training_tokens(), excluded_ids)
            self.load_training_tokens = None
        return super().forward(*args, **kwargs)

    def get_normalized_probs(self, net_output: ModelOutput, log_probs: bool, sample: object = None) -> Tensor:
        probs = super().get_normalized_probs(net_output, log_probs, sample)
        # An upstream criterion calls backward(), so the result must depend on the dummy parameter.
        return probs + 0 * self.decoder.unused if self.training else probs


NotesNgramModel.register_architectures("notes_ngram_family")
