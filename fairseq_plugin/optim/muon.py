"""Muon for the layers' weight matrices and AdamW for all other parameters, as one torch optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from fairseq_plugin.optim.eager import EagerOptimizer
from fairseq_plugin.utils.hardware import has_fast_bf16

# The coefficients a, b and c of each Newton-Schulz iteration.
DEFAULT_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)] * 5
# The best three iterations for singular values from 0.01 to 1, found by linear programming. They train equally well
# where a matrix's smaller dimension is in THREE_STEP_DIMS. Smaller matrices cost little, and larger ones are untested.
THREE_STEP_COEFFICIENTS = [(7.9424, -22.2874, 15.824), (3.6168, -2.6555, 0.5127), (2.6681, -1.9508, 0.4363)]
THREE_STEP_DIMS = range(65, 129)
MAX_STACKED_ELEMENTS = 1 << 21  # on a CPU, matrices of one shape are stacked up to this size

type Scalar = float | Tensor  # a tensor inside a CUDA graph, which would freeze a float
type ParameterGroup = dict[str, Any]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Maps all singular values of `matrices` [count, rows, columns] to about 1: X ← aX + (bA + cA²)X, with A = XXᵀ."""
    is_transposed = matrices.shape[1] > matrices.shape[2]  # so that A is the smaller Gram matrix
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_(min=1e-20)
    x = x.mT if is_transposed else x
    x = x.to(torch.bfloat16 if has_fast_bf16(x.device.type) else x.dtype, memory_format=torch.contiguous_format)
    for a, b, c in THREE_STEP_COEFFICIENTS if x.shape[1] in THREE_STEP_DIMS else DEFAULT_COEFFICIENTS:
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_transposed else x


def compute_nesterov_update(
    velocities: list[Tensor], gradients: list[Tensor], momentum: float, grad_factor: float
) -> Tensor:
    """Sets v ← momentum·v + g, with g = grad_factor·gradient, and returns the stacked updates v + g/momentum."""
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, gradients, alpha=grad_factor)
    updates = torch.stack(velocities)
    torch._foreach_add_(updates.unbind(), gradients, alpha=grad_factor / momentum)
    return updates


def apply_update(weights: list[Tensor], updates: Tensor, lr: float, scale: float, weight_decay: float) -> None:
    """Sets W ← W − lr·(weight_decay·W + scale·update), for `weights` of one shape and their stacked `updates`."""
    updates = updates.to(weights[0].dtype, memory_format=torch.contiguous_format)
    torch._foreach_mul_(weights, 1 - lr * weight_decay)
    torch._foreach_add_(weights, updates.reshape(-1, *weights[0].shape).unbind(), alpha=-lr * scale)


def _get_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return cast(list[Tensor], [parameter.grad for parameter in parameters])


class MuonAdamW(EagerOptimizer):
    """Applies Muon to the parameter groups whose "blocks" is nonzero, and AdamW to the others.

    "blocks" is the number of matrices stacked in each parameter, which are orthogonalized separately. Schedulers set
    one "lr" for all groups, so each group also has an "lr_scale".
    """

    def __init__(self, groups: list[ParameterGroup], **defaults: object) -> None:
        super().__init__(groups, {"blocks": 0, "lr_scale": 1.0, **defaults})
        self.update_kernels: tuple[Callable[..., Tensor], Callable[..., None]] = compute_nesterov_update, apply_update
        self.scaled_rows: list[tuple[Tensor, int, float]] = []

    def scale_row_updates(self, parameter: Tensor, row_count: int, factor: float) -> None:
        """Multiplies the learning rate of the last `row_count` rows of `parameter` by `factor`."""
        self.scaled_rows.append((parameter, row_count, factor))

    @torch.no_grad()
    def step(self, closure: None = None, grad_factor: Scalar = 1.0, lr: Tensor | None = None) -> None:  # type: ignore[override]
        """Updates the parameters as if their gradients had been multiplied by `grad_factor`.

        A CUDA graph passes `grad_factor` and `lr` as tensors, and sets `update_kernels` to kernels that accept them.
        """
        previous_rows = [parameter[-row_count:].clone() for parameter, row_count, _ in self.scaled_rows]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                update_group = self._apply_muon if group["blocks"] else self._apply_adamw
                update_group(parameters, group, (group["lr"] if lr is None else lr) * group["lr_scale"], grad_factor)
        for (parameter, row_count, factor), rows in zip(self.scaled_rows, previous_rows, strict=True):
            parameter[-row_count:] = rows.lerp_(parameter[-row_count:], factor)  # an update is linear in the rate

    def _get_state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Returns each parameter's state tensor `name`, which starts as zeros."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                shape = () if name == "step" else parameter.shape
                self.state[parameter][name] = torch.zeros(shape, device=parameter.device, dtype=parameter.dtype)
        return [self.state[parameter][name] for parameter in parameters]

    def _apply_adamw(self, parameters: list[Tensor], group: ParameterGroup, lr: Scalar, grad_factor: Scalar) -> None:
        device = parameters[0].device
        steps = self._get_state(parameters, "step")
        if steps[0].device != device:  # loading a checkpoint leaves them on the CPU
            for parameter, step in zip(parameters, steps, strict=True):
                self.state[parameter]["step"] = step.to(parameter.device)
            steps = self._get_state(parameters, "step")
        grad_scale = 1 / grad_factor  # the fused kernel divides the gradients by it
        adamw(
            parameters,
            _get_gradients(parameters),
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            steps,
            fused=True,
            grad_scale=grad_scale if isinstance(grad_scale, Tensor) else torch.full((), grad_scale, device=device),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _apply_muon(self, parameters: list[Tensor], group: ParameterGroup, lr: Scalar, grad_factor: Scalar) -> None:
        parameters_by_shape = defaultdict(list)
        for parameter in parameters:
            parameters_by_shape[parameter.shape].append(parameter)
        compute_updates, apply_updates = self.update_kernels
        for (row_count, column_count), matrices in parameters_by_shape.items():
            block_shape = row_count // group["blocks"], column_count
            scale = 0.2 * max(block_shape) ** 0.5  # matches AdamW's update RMS, so that one learning rate suits both
            chunk_size = len(matrices)
            if matrices[0].is_cpu:
                chunk_size = max(MAX_STACKED_ELEMENTS // (row_count * column_count), 1)
            for start in range(0, len(matrices), chunk_size):
                chunk = matrices[start : start + chunk_size]
                velocities = self._get_state(chunk, "velocity")
                updates = compute_updates(velocities, _get_gradients(chunk), group["momentum"], grad_factor)
                apply_updates(chunk, orthogonalize(updates.view(-1, *block_shape)), lr, scale, group["weight_decay"])
