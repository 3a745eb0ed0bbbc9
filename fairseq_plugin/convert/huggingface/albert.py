"""Export of a BERT without an embedding LayerNorm as an ALBERT.

transformers' BERT always normalizes its embeddings, and notes_bert does not. An ALBERT with unshared layers is the
same stack, with a linear layer after the embeddings that can invert their LayerNorm.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

VARIANCE_CONSTANT = 2.0**15  # dominates the variance of an embedding, and is finite in fp16
ALBERT_KEY_SUBSTITUTIONS = {
    r"encoder\.layer\.(\d+)": r"encoder.albert_layer_groups.\1.albert_layers.0",
    r"attention\.(self|output)\.": "attention.",
    r"intermediate\.dense": "ffn",
    r"output\.dense": "ffn_output",
    r"output\.LayerNorm": "full_layer_layer_norm",
    r"cls\.(predictions\.)(transform\.)?": r"\1",
    r"pooler\.dense": "pooler",
}


def convert_bert_to_albert(bert_state: dict[str, Tensor], embed_dim: int) -> dict[str, Tensor]:
    """Converts a state dict with transformers' BERT keys and no embedding LayerNorm into an equivalent ALBERT's.

    An embedding x becomes [x, 0, C, −C, 0, …] of size 2 · `embed_dim`, where C is VARIANCE_CONSTANT. C fixes the
    variance, so LayerNorm is linear in x, and the first 0 records the mean that LayerNorm subtracts. The output of
    the masked LM head's transform is duplicated to the same size.
    """
    albert_state = {}
    for key, weight in bert_state.items():
        if key.startswith("embeddings.") or key.endswith("decoder.weight"):
            weight = F.pad(weight, (0, embed_dim))
        elif ".transform." in key:
            weight = torch.cat([weight, weight])
        for pattern, replacement in ALBERT_KEY_SUBSTITUTIONS.items():
            key = re.sub(pattern, replacement, key)
        albert_state[key] = weight

    segment_embeddings = albert_state["embeddings.token_type_embeddings.weight"]
    segment_embeddings[:, embed_dim + 1 : embed_dim + 3] = torch.tensor([VARIANCE_CONSTANT, -VARIANCE_CONSTANT])
    norm_weight = torch.full((embed_dim + 1,), VARIANCE_CONSTANT / embed_dim**0.5)
    albert_state["embeddings.LayerNorm.weight"] = F.pad(norm_weight, (0, embed_dim - 1))
    albert_state["embeddings.LayerNorm.bias"] = torch.zeros(2 * embed_dim)
    inverse_projection = torch.eye(embed_dim, 2 * embed_dim)
    inverse_projection[:, embed_dim] = -1  # adds the mean back
    albert_state["encoder.embedding_hidden_mapping_in.weight"] = inverse_projection
    albert_state["encoder.embedding_hidden_mapping_in.bias"] = torch.zeros(embed_dim)
    return albert_state
