"""The fairseq model of ELMo."""

from typing import Any

from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from fairseq_plugin.models.adapters import ModelOutput
from fairseq_plugin.models.classifier import ClassifierModel
from fairseq_plugin.models.config import DecoderConfig, ModelOptions
from fairseq_plugin.models.language_models import NotesLanguageModel
from fairseq_plugin.nn.ops.loss import LossOutput
from fairseq_plugin.text.vocabulary import Vocabularies
from fairseq_plugin.utils.errors import InputError


class NotesElmoModel(NotesLanguageModel, ClassifierModel):
    family = "elmo"
    config_class = DecoderConfig
    presets = {"notes_elmo": {"decoder_layers": 2, "decoder_embed_dim": 256}}
    head_pattern = r"\w*decoder\.(project|norm|output)\.|classification_heads\."

    def build_network(self, options: ModelOptions, vocabularies: Vocabularies, task: FairseqTask) -> nn.Module:
        network: Any = super().build_network(options, vocabularies, task)
        if not network.classification_heads:
            network.init_output_bias(vocabularies.source.counts)
        return network

    def forward(
        self,
        src_tokens: Tensor,
        *args: Any,
        classification_head_name: str | None = None,
        return_tag_logits: bool = False,
        **kwargs: Any,
    ) -> ModelOutput | LossOutput:
        if return_tag_logits:
            return self.network.compute_tag_logits(src_tokens), {}
        if classification_head_name is not None:
            return self.network.compute_class_logits(src_tokens, classification_head_name), {}
        if self.training and kwargs.get("target") is None:
            raise InputError(
                "--arch notes_elmo requires --criterion notes_cross_entropy, which trains the forward and backward LSTM"
            )
        return super().forward(src_tokens, *args, **kwargs)


NotesElmoModel.register_architectures("notes_elmo_family")
