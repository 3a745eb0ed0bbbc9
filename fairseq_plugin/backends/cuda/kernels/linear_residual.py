"""A sublayer's first linear layer, whose backward GEMM also adds the gradient of the residual connection."""

from typing import Any

import torch
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.column_sum import compute_bias_gradient


class _LinearResidualFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return x.view_as(x), torch.addmm(bias, x, weight.t())

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return grad_residual.addmm_(grad, weight), grad.t() @ x, compute_bias_gradient(grad)


def linear_with_residual(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the residual `x` [N, D], and x·weightᵀ + bias.

    The backward pass overwrites the residual's gradient, so nothing else may hold that.
    """
    return _LinearResidualFunction.apply(x, weight, bias)
