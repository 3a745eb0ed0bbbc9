"""Dropout from one random byte per element. On a CPU, torch's costs more than the matrix multiplications around it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _sample_mask(x: Tensor, dropout_p: float) -> tuple[Tensor, float]:
    """Returns a 0/1 mask like `x`, and the scale that preserves the mean. `dropout_p` is rounded to 1/256 steps."""
    threshold = min(max(round(dropout_p * 256), 1), 255)
    random_integers = torch.empty((x.numel() + 7) // 8, dtype=torch.int64).random_(-(2**63), None)
    random_bytes = random_integers.view(torch.uint8)[: x.numel()].view(x.shape)
    return random_bytes.to(x.dtype).ge_(threshold), 256 / (256 - threshold)


def dropout(x: Tensor, dropout_p: float) -> Tensor:
    """Zeroes each element with probability `dropout_p`, and rescales the others. Pass 0 in evaluation mode."""
    if dropout_p == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, dropout_p)
    mask, scale = _sample_mask(x, dropout_p)
    return (x * mask).mul_(scale)


def add_with_dropout(residual: Tensor, x: Tensor, dropout_p: float) -> Tensor:
    """Returns residual + dropout(x, dropout_p), in one pass on a CPU."""
    if dropout_p == 0 or not x.is_cpu:
        return residual + dropout(x, dropout_p)
    mask, scale = _sample_mask(x, dropout_p)
    return torch.addcmul(residual, x, mask, value=scale)
