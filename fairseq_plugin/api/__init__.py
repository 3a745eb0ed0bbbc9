"""The model classes that `fairseq_plugin.load` returns, and their result types. They never import fairseq."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fairseq_plugin.api.classification import ClassificationModel, RegressionModel
    from fairseq_plugin.api.language_model import CausalLanguageModel, Word2VecModel
    from fairseq_plugin.api.loaded_model import LoadedModel
    from fairseq_plugin.api.loading import open_model
    from fairseq_plugin.api.masked_lm import MaskedLanguageModel
    from fairseq_plugin.api.model import Model
    from fairseq_plugin.api.multilabel import MultiLabelClassificationModel
    from fairseq_plugin.api.results import CheckpointInfo, EvaluationReport, TranslationResult
    from fairseq_plugin.api.tagging import TaggingModel
    from fairseq_plugin.api.translation import TranslationModel
    from fairseq_plugin.pipelines.generation import GenerationResult
    from fairseq_plugin.pipelines.language_model import Score
    from fairseq_plugin.pipelines.tagging import TaggingResult
    from fairseq_plugin.visualization.line_attention import LineAttention

__all__ = [
    "CausalLanguageModel",
    "CheckpointInfo",
    "ClassificationModel",
    "EvaluationReport",
    "GenerationResult",
    "LineAttention",
    "LoadedModel",
    "MaskedLanguageModel",
    "Model",
    "MultiLabelClassificationModel",
    "RegressionModel",
    "Score",
    "TaggingModel",
    "TaggingResult",
    "TranslationModel",
    "TranslationResult",
    "Word2VecModel",
    "open_model",
]

# Each name is imported at its first use, so that a command loads only the code of its own task.
_MODULE_BY_NAME = {
    "ClassificationModel": "api.classification",
    "RegressionModel": "api.classification",
    "CausalLanguageModel": "api.language_model",
    "Word2VecModel": "api.language_model",
    "LoadedModel": "api.loaded_model",
    "open_model": "api.loading",
    "MaskedLanguageModel": "api.masked_lm",
    "Model": "api.model",
    "MultiLabelClassificationModel": "api.multilabel",
    "CheckpointInfo": "api.results",
    "EvaluationReport": "api.results",
    "TranslationResult": "api.results",
    "TaggingModel": "api.tagging",
    "TranslationModel": "api.translation",
    "GenerationResult": "pipelines.generation",
    "Score": "pipelines.language_model",
    "TaggingResult": "pipelines.tagging",
    "LineAttention": "visualization.line_attention",
}

if not TYPE_CHECKING:  # otherwise a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"fairseq_plugin.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
