"""The output projection fused with the cross-entropy loss, so that a whole batch's logits are never materialized."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_plugin.nn.ops import AutogradContext
from fairseq_plugin.nn.ops.linear import Linear, compute_weight_gradient, linear
from fairseq_plugin.nn.ops.sampled_softmax import VocabularySample, sample_vocabulary
from fairseq_plugin.utils.hardware import ROW_MULTIPLE, get_compute_dtype
from fairseq_plugin.utils.symbols import PAD

CPU_LOGITS_CHUNK_SIZE = 1 << 22  # elements; fits in the last-level cache
GPU_LOGITS_CHUNK_SIZE = 1 << 27


class LossOutput(NamedTuple):
    """Sums over the non-padding targets."""

    smoothed_loss: Tensor
    nll: Tensor
    correct_count: Tensor | None  # the number of targets with the largest logit, if requested


def compute_rows_per_chunk(x: Tensor, vocabulary_size: int, min_rows: int = ROW_MULTIPLE) -> int:
    """Returns the number of rows of `x` to project to logits at a time."""
    chunk_size = CPU_LOGITS_CHUNK_SIZE if x.is_cpu else GPU_LOGITS_CHUNK_SIZE
    return max(chunk_size // vocabulary_size // ROW_MULTIPLE * ROW_MULTIPLE, min_rows)


def softmax_in_place(logits: Tensor) -> Tensor:
    """Overwrites `logits` [N, V] with probabilities, and returns each row's logsumexp [N, 1]."""
    accumulation_dtype = torch.promote_types(logits.dtype, torch.float32)
    max_logits = logits.amax(1, keepdim=True).to(accumulation_dtype)
    torch.softmax(logits, 1, out=logits)
    return max_logits - logits.amax(1, keepdim=True).to(accumulation_dtype).log()  # max(p) = exp(max(z) − logsumexp)


def _scatter_rows(rows: Tensor | None, indices: Tensor, row_count: int) -> Tensor | None:
    """Returns a tensor of `row_count` rows that has `rows` at `indices`, and zeros elsewhere."""
    return None if rows is None else rows.new_zeros(row_count, *rows.shape[1:]).index_copy_(0, indices, rows)


class _LinearCrossEntropy(torch.autograd.Function):
    """With z = xWᵀ + b and p = softmax(z): loss = logsumexp(z) − c·z[target] − ε·Σz, and ∂loss/∂z = p − c·onehot − ε.

    As in fairseq, ε = smoothing/(V − 1) and the confidence c = 1 − smoothing − ε. The forward pass computes the
    gradients, while each chunk of logits exists. The terms in ε need no pass over the logits, since Σz = x·ΣW + Σb.
    W is `weight`, and its gradient goes to `trainable_rows`, which is W itself or its last rows.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        trainable_rows: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        targets: Tensor,
        smoothing: float,
        consistency: float,
        dtype: torch.dtype,
        is_grad_enabled: bool,
        count_correct: bool,
        sample: VocabularySample | None,
        softmax: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3] if is_grad_enabled else [False] * 3
        epsilon = smoothing / (len(weight) - 1)
        confidence = 1 - smoothing - epsilon
        non_padding_mask = (targets != PAD)[:, None]

        # The rows of the projection that are scored: all of them, or those of the sampled softmax.
        scored_weight = weight
        scored_bias = bias
        frozen_count = scored_frozen_count = len(weight) - len(trainable_rows)
        if sample is not None:
            scored_frozen_count = int(torch.searchsorted(sample.token_ids, frozen_count))
            targets = torch.searchsorted(sample.token_ids, targets)
            scored_weight = weight.index_select(0, sample.token_ids)
            scored_bias = sample.log_weights if bias is None else sample.log_weights + bias[sample.token_ids]
        cast_x = (x * non_padding_mask).to(dtype)  # zeroed padding rows add nothing to ∂W
        cast_weight = scored_weight.to(dtype)
        cast_bias = None if scored_bias is None else scored_bias.to(dtype)

        accumulation_dtype = torch.promote_types(dtype, torch.float32)
        logsumexp = x.new_empty(len(x), 1, dtype=accumulation_dtype)
        target_logits = x.new_empty(len(x), 1, dtype=accumulation_dtype)
        grad_x = torch.empty_like(x, dtype=accumulation_dtype) if needs_x_grad else None
        scored_trainable_rows = scored_weight[scored_frozen_count:]
        grad_weight = torch.zeros_like(scored_trainable_rows, dtype=accumulation_dtype) if needs_weight_grad else None
        grad_bias = weight.new_zeros(len(scored_weight), dtype=accumulation_dtype) if needs_bias_grad else None
        correct_count = targets.new_zeros(())

        chunk_size = compute_rows_per_chunk(x, len(scored_weight), min_rows=4 * ROW_MULTIPLE)
        for start in range(0, len(x), chunk_size):
            rows = slice(start, start + chunk_size)
            target_ids = targets[rows, None]
            logits = linear(cast_x[rows], cast_weight, cast_bias)
            target_logits[rows] = logits.gather(1, target_ids)
            if count_correct:
                correct_count += ((logits.argmax(1, keepdim=True) == target_ids) & non_padding_mask[rows]).sum()
            logsumexp[rows] = softmax(logits)  # `logits` now holds p
            if not is_grad_enabled:
                continue
            target_grads = (target_logits[rows] - logsumexp[rows]).exp() - confidence
            grad_logits = _convert_probs_to_gradient(logits, target_ids, target_grads.to(dtype), consistency)
            if grad_x is not None:
                grad_x[rows] = linear(grad_logits, cast_weight.t())
            if grad_weight is not None:
                grad_weight += compute_weight_gradient(grad_logits[:, scored_frozen_count:], cast_x[rows])
            if grad_bias is not None:
                grad_bias += (non_padding_mask[rows].t().to(dtype) @ grad_logits)[0]
        if sample is not None:
            grad_weight = _scatter_rows(
                grad_weight, sample.token_ids[scored_frozen_count:] - frozen_count, len(trainable_rows)
            )
            grad_bias = _scatter_rows(grad_bias, sample.token_ids, len(weight))

        # The terms in ε, over the full vocabulary.
        token_count = non_padding_mask.sum()
        x_sum = cast_x.sum(0, dtype=accumulation_dtype)
        weight_sum = weight.sum(0, dtype=accumulation_dtype)
        logit_sum = x_sum @ weight_sum + (0 if bias is None else token_count * bias.sum(dtype=accumulation_dtype))
        loss = ((logsumexp - confidence * target_logits) * non_padding_mask).sum() - epsilon * logit_sum
        nll = ((logsumexp - target_logits) * non_padding_mask).sum()
        ctx.gradients = (
            None if grad_x is None else grad_x.sub_(weight_sum, alpha=epsilon).mul_(non_padding_mask),
            None if grad_weight is None else grad_weight.sub_(x_sum, alpha=epsilon),
            None if grad_bias is None else grad_bias.sub_(token_count * epsilon),
        )
        ctx.mark_non_differentiable(nll, correct_count)
        return loss, nll, correct_count

    @staticmethod
    def backward(ctx: AutogradContext, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient * grad_loss for gradient in ctx.gradients]
        return *gradients, *[None] * 9  # only x, trainable_rows and bias are differentiable


def _convert_probs_to_gradient(probs: Tensor, target_ids: Tensor, target_grads: Tensor, consistency: float) -> Tensor:
    """Overwrites `probs` [N, V] with p − c·onehot + consistency·(p − q). `target_grads` [N, 1] is p[target] − c."""
    if consistency:
        first_pass, second_pass = probs[0::2], probs[1::2]
        difference = first_pass - second_pass
    row_indices = torch.arange(len(probs), device=probs.device)[:, None]
    probs[row_indices, target_ids] = target_grads  # scatter_ would copy bf16 to fp32
    if consistency:
        first_pass.add_(difference, alpha=consistency)
        second_pass.sub_(difference, alpha=consistency)
    return probs


def compute_linear_cross_entropy(
    x: Tensor,
    output: Linear,
    targets: Tensor,
    smoothing: float = 0.0,
    count_correct: bool = False,
    consistency: float = 0.0,
    inclusion_probs: Tensor | None = None,
    softmax: Callable[[Tensor], Tensor] = softmax_in_place,
) -> LossOutput:
    """Returns the label-smoothed cross-entropy of the logits `output(x)`, summed over the `targets` that are not PAD.

    `x` is [N, D], and `targets` is [N]. `count_correct` also counts the targets that have the largest logit.
    With `consistency`, rows 2i and 2i+1 are one token under two dropout masks, and each also has the other's
    prediction q as a soft target. That adds consistency·(p − q) to ∂loss/∂z, and nothing to the returned value.
    With `inclusion_probs` [V], a CPU estimates the softmax's normalizer from a sample of the rare tokens.
    `softmax` is a kernel with the contract of `softmax_in_place`.
    """
    if padding_count := -len(x) % ROW_MULTIPLE:
        x = F.pad(x, (0, 0, 0, padding_count))
        targets = F.pad(targets, (0, padding_count), value=PAD)
    dtype = get_compute_dtype(x)
    weight = output.weight
    with torch.autocast(x.device.type, enabled=False):
        sample = sample_vocabulary(inclusion_probs, targets) if inclusion_probs is not None and x.is_cpu else None
        smoothed_loss, nll, correct_count = _LinearCrossEntropy.apply(
            x,
            getattr(output, "trainable_weight", weight),  # see nn/trainable_rows.py
            output.bias,
            weight.detach(),
            targets,
            smoothing,
            consistency,
            dtype,
            torch.is_grad_enabled(),
            count_correct,
            sample,
            softmax,
        )
    return LossOutput(smoothed_loss, nll, correct_count if count_correct else None)
