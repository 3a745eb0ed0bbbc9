"""Access to the input embedding matrix of a checkpoint of any model family."""

from torch import Tensor

from fairseq_plugin.checkpoint.files import Checkpoint
from fairseq_plugin.checkpoint.networks import require_builtin_network
from fairseq_plugin.utils.errors import InputError


def get_embedding_matrix(checkpoint: Checkpoint, allow_custom_network: bool = False) -> tuple[Tensor, int]:
    """Returns the input embedding matrix [vocab_size, embed_dim], and the --min-count below which rows are untrained.

    A modified model may compute its embeddings differently, so it is an InputError unless `allow_custom_network`.
    """
    for key in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        if key in checkpoint.weights:
            if not allow_custom_network:
                require_builtin_network(checkpoint)
            return checkpoint.weights[key], checkpoint.metadata.options.get("min_count", 0)
    raise InputError(f"{checkpoint.name} has the architecture {checkpoint.metadata.arch}, which has no word vectors")
