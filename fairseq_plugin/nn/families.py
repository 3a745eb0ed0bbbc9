"""The network class for each value of `family` in a checkpoint's metadata."""

from typing import Any

from torch import nn

from fairseq_plugin.nn.baselines.context_window import FeedForwardLanguageModel
from fairseq_plugin.nn.baselines.elmo import Elmo
from fairseq_plugin.nn.baselines.ngram import NgramModel
from fairseq_plugin.nn.baselines.recurrent import LstmLanguageModel, LstmTranslator, RnnLanguageModel
from fairseq_plugin.nn.baselines.word2vec import Word2Vec
from fairseq_plugin.nn.transformer.bert import Bert
from fairseq_plugin.nn.transformer.model import Transformer, TransformerLanguageModel

# Each takes the model's flags and its vocabulary size; a translator takes the source's and the target's.
NETWORK_CLASSES: dict[str, type[Any]] = {
    "translator": Transformer,
    "lstm_translator": LstmTranslator,
    "bert": Bert,
    "ngram": NgramModel,
    "nnlm": FeedForwardLanguageModel,
    "rnn_lm": RnnLanguageModel,
    "lstm_lm": LstmLanguageModel,
    "transformer_lm": TransformerLanguageModel,
    "elmo": Elmo,
    "word2vec": Word2Vec,
}
TORCH_MODULE_CLASSES = nn.Embedding, nn.LayerNorm, nn.ModuleDict, nn.ModuleList


def is_builtin_module(module: nn.Module) -> bool:
    """Whether the exact class of `module` is defined by the plugin, or is a torch class that its networks use."""
    return type(module) in TORCH_MODULE_CLASSES or type(module).__module__.startswith("fairseq_plugin.")
