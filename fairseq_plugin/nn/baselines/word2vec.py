"""word2vec (CBOW and skip-gram) with negative sampling, as matrix multiplications.

The corpus comes in blocks of L words that share K negative samples. All scores of a block are then one multiplication,
[L, D] × [D, L + K], and a band matrix of weights selects the pairs that are within a window of each other.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_plugin.nn.config import Word2VecConfig
from fairseq_plugin.nn.ops import AutogradContext
from fairseq_plugin.nn.sequence_module import SequenceModule
from fairseq_plugin.utils.hardware import VECTOR_LENGTH, get_compute_dtype
from fairseq_plugin.utils.threads import map_on_torch_threads

CPU_BLOCK_CHUNK_SIZE = 256  # fits in the processor's cache
MAX_KERNEL_THREADS = 4  # each thread has a copy of the gradients, and the copies must be summed
MAX_KERNEL_BLOCK_LENGTH = 64  # the kernel's running product grows by a factor of up to 2 per word


def compute_window_weights(length: int, window: int, device: torch.device) -> Tensor:
    """Returns [L, L]: the probability that word j is in word i's window, whose size is uniform from 1 to `window`."""
    positions = torch.arange(length, device=device)
    distances = (positions[:, None] - positions).abs()
    return ((window + 1 - distances) / window).clamp_(min=0).fill_diagonal_(0)


class _UsedRows(NamedTuple):
    """The rows of an embedding matrix that a batch reads."""

    ids: Tensor  # in ascending order
    inverse_indices: Tensor  # [V]: the index in `ids` of each used row

    @classmethod
    def from_ids(cls, embedding: Tensor, *id_tensors: Tensor) -> Self:
        is_used = embedding.new_zeros(len(embedding), dtype=torch.bool)
        for ids in id_tensors:
            is_used.scatter_(0, ids.flatten(), True)
        return cls(is_used.nonzero().squeeze(1), is_used.cumsum(0, dtype=torch.int32).sub_(1))


def _compute_loss_with_matmul(
    embeddings: list[Tensor],
    used_rows: list[_UsedRows],
    words: Tensor,
    lines: Tensor,
    negatives: Tensor,
    config: Word2VecConfig,
    is_cbow: bool,
    dtype: torch.dtype,
    is_grad_enabled: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Returns the loss, and the gradients of the `used_rows` of the input and output `embeddings`."""
    input_rows, output_rows = used_rows
    input_embedding = embeddings[0].index_select(0, input_rows.ids).to(dtype)
    output_embedding = embeddings[1].index_select(0, output_rows.ids).to(dtype)
    input_indices = input_rows.inverse_indices[words].long()  # [blocks, L]
    output_indices = output_rows.inverse_indices[torch.cat([words, negatives], dim=1)].long()  # [blocks, L + K]
    block_count, length = lines.shape
    negative_count = negatives.shape[1]

    window_weights = compute_window_weights(length, config.window, words.device).to(dtype)
    signs = F.pad(window_weights.new_full((length,), -1), (0, negative_count), value=1)
    negative_weight = config.negative / negative_count
    cbow_weights = F.pad(torch.eye(length).to(window_weights), (0, negative_count), value=negative_weight)
    accumulation_dtype = torch.promote_types(dtype, torch.float32)
    grad_input = torch.zeros_like(input_embedding, dtype=accumulation_dtype)
    grad_output = torch.zeros_like(output_embedding, dtype=accumulation_dtype)
    loss = grad_input.new_zeros(())

    chunk_size = CPU_BLOCK_CHUNK_SIZE if words.is_cpu else block_count
    chunks = (tensor.split(chunk_size) for tensor in (input_indices, output_indices, lines.to(dtype)))
    for input_chunk, output_chunk, line_chunk in zip(*chunks, strict=True):
        h = F.embedding(input_chunk, input_embedding)  # [blocks, L, D]
        y = F.embedding(output_chunk, output_embedding)  # [blocks, L + K, D]
        context_weights = (line_chunk[:, :, None] - line_chunk[:, None, :]).eq_(0).mul_(window_weights)
        context_sizes = context_weights.sum(2, keepdim=True)
        if is_cbow:
            h = context_weights.div_(context_sizes.clamp(min=1e-3)) @ h
            pair_weights = cbow_weights * context_sizes.sign()
        else:
            negative_weights = (context_sizes * negative_weight).expand(-1, -1, negative_count)
            pair_weights = torch.cat([context_weights, negative_weights], dim=2)
        z = (h @ y.mT).mul_(signs)  # [blocks, L, L + K]
        loss += F.softplus(z).mul_(pair_weights).sum()
        if is_grad_enabled:
            grad_z = z.sigmoid_().mul_(pair_weights).mul_(signs)
            grad_h = context_weights.mT @ (grad_z @ y) if is_cbow else grad_z @ y
            grad_y = grad_z.mT @ h
            grad_input.index_add_(0, input_chunk.flatten(), grad_h.flatten(0, 1).to(accumulation_dtype))
            grad_output.index_add_(0, output_chunk.flatten(), grad_y.flatten(0, 1).to(accumulation_dtype))
    return loss, [grad_input, grad_output]


def _can_use_cbow_kernel(embedding: Tensor, words: Tensor, negatives: Tensor) -> bool:
    block_length = words.shape[1]
    return (
        embedding.is_cpu
        and embedding.dtype == torch.float32
        and embedding.shape[1] >= VECTOR_LENGTH
        and negatives.shape[1] == VECTOR_LENGTH
        and block_length % VECTOR_LENGTH == 0
        and block_length <= MAX_KERNEL_BLOCK_LENGTH
    )


def _compute_loss_with_cbow_kernel(
    embeddings: list[Tensor],
    used_rows: list[_UsedRows],
    words: Tensor,
    lines: Tensor,
    negatives: Tensor,
    config: Word2VecConfig,
) -> tuple[Tensor, list[Tensor]]:
    """Returns CBOW's loss and gradients. Each thread accumulates separate gradients, so results are deterministic."""
    from fairseq_plugin.nn.ops.cbow import compute_cbow_gradients

    thread_count = min(torch.get_num_threads(), MAX_KERNEL_THREADS, len(words))
    embedding_arrays = tuple(embedding.detach().numpy() for embedding in embeddings)
    inverse_indices = tuple(rows.inverse_indices.numpy() for rows in used_rows)
    window_weights = compute_window_weights(words.shape[1], config.window, words.device).numpy()
    negative_weight = config.negative / negatives.shape[1]

    def process_shard(shard: tuple[np.ndarray, ...]) -> tuple[float, *tuple[np.ndarray, ...]]:
        # The kernel requires one spare row at the end of each gradient.
        gradients = tuple(np.zeros((len(rows.ids) + 1, config.embed_dim), np.float32) for rows in used_rows)
        loss = compute_cbow_gradients(
            embedding_arrays, inverse_indices, gradients, *shard, window_weights, negative_weight
        )
        return loss, *gradients

    split_arrays = (np.array_split(tensor.numpy(), thread_count) for tensor in (words, lines.float(), negatives))
    shards = list(zip(*split_arrays, strict=True))
    losses, *shard_gradients = zip(*map_on_torch_threads(process_shard, shards), strict=True)
    gradients = [reduce(Tensor.add_, map(torch.from_numpy, arrays))[:-1] for arrays in shard_gradients]
    return torch.tensor(sum(losses)), gradients


class _NegativeSamplingLoss(torch.autograd.Function):
    """loss = Σ weight·softplus(z), with z = −h·y for a positive pair and z = h·y for a negative one.

    y is an output embedding. In skip-gram, h is a word's input embedding, and its context words are the positives. In
    CBOW, h is the mean of a word's context, and that word is the positive. Only the used rows are read and updated.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        input_embedding: Tensor,
        output_embedding: Tensor,
        words: Tensor,
        lines: Tensor,
        negatives: Tensor,
        config: Word2VecConfig,
        is_cbow: bool,
        is_sparse: bool,
        dtype: torch.dtype,
        is_grad_enabled: bool,
    ) -> Tensor:
        embeddings = [input_embedding, output_embedding]
        used_rows = [_UsedRows.from_ids(input_embedding, words), _UsedRows.from_ids(output_embedding, words, negatives)]
        if is_cbow and _can_use_cbow_kernel(input_embedding, words, negatives):
            loss, gradients = _compute_loss_with_cbow_kernel(embeddings, used_rows, words, lines, negatives, config)
        else:
            loss, gradients = _compute_loss_with_matmul(
                embeddings, used_rows, words, lines, negatives, config, is_cbow, dtype, is_grad_enabled
            )
        ctx.used_rows = used_rows
        ctx.gradients = gradients
        ctx.embedding_shape = input_embedding.shape
        ctx.is_sparse = is_sparse
        return loss

    @staticmethod
    def backward(ctx: AutogradContext, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        needs_scaling = not grad_loss.is_cpu or bool(grad_loss != 1)  # reading a GPU's value would synchronize
        gradients = []
        for rows, values in zip(ctx.used_rows, ctx.gradients, strict=True):
            if needs_scaling:
                values.mul_(grad_loss)
            gradient = torch.sparse_coo_tensor(rows.ids[None], values, ctx.embedding_shape, check_invariants=False)
            gradients.append(gradient if ctx.is_sparse else gradient.to_dense())
        return *gradients, *[None] * 8  # only the two embeddings are differentiable


class Word2VecEmbeddings(SequenceModule):
    """`embed_tokens` is the input embedding (Q in notes.txt). `output` is the context embedding, used in training."""

    config: Word2VecConfig

    def __init__(self, config: Word2VecConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList()
        weight = torch.empty(vocabulary_size, config.embed_dim).uniform_(-1 / config.embed_dim, 1 / config.embed_dim)
        self.embed_tokens = nn.Embedding.from_pretrained(weight, freeze=False)
        self.output = nn.Embedding.from_pretrained(torch.zeros_like(weight), freeze=False)


class Word2Vec(nn.Module):
    def __init__(self, options: Mapping[str, Any], vocabulary_size: int) -> None:
        super().__init__()
        self.encoder = Word2VecEmbeddings(Word2VecConfig.from_options(options, "encoder"), vocabulary_size)

    def compute_loss(
        self, words: Tensor, lines: Tensor, negatives: Tensor, is_cbow: bool, is_sparse: bool = False
    ) -> Tensor:
        """Returns the summed loss of CBOW or skip-gram, for the ids `words` [blocks, L] and `negatives` [blocks, K].

        `lines` [blocks, L] numbers each word's line from 0 in its block; no window crosses a line boundary.
        `is_sparse` makes the gradients sparse tensors.
        """
        input_embedding = self.encoder.embed_tokens.weight
        dtype = get_compute_dtype(input_embedding)
        with torch.autocast(words.device.type, enabled=False):
            return _NegativeSamplingLoss.apply(
                input_embedding,
                self.encoder.output.weight,
                words,
                lines,
                negatives,
                self.encoder.config,
                is_cbow,
                is_sparse,
                dtype,
                torch.is_grad_enabled(),
            )
