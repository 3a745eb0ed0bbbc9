"""Muon's work before and after orthogonalization, each in one kernel over all the matrices of a shape."""

# mypy: disable-error-code="no-untyped-def"
import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.backends.cuda.kernels.launch import ceil_div

TILE_SIZE = 2048


@functools.cache
def _build_pointer_table(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    """The table is cached, since a captured graph goes on reading it."""
    return torch.tensor(addresses, device=device)


def _get_pointer_table(matrices: Sequence[Tensor]) -> Tensor:
    return _build_pointer_table(tuple(matrix.data_ptr() for matrix in matrices), matrices[0].device)


@triton.jit
def _locate_tile(pointer_table, element_count, tile_size: tl.constexpr):
    """This program's pointers into its fp32 matrix, its offsets in the stack of all matrices, and their mask."""
    offsets = tl.program_id(0) * tile_size + tl.arange(0, tile_size)
    matrix = tl.load(pointer_table + tl.program_id(1)).to(tl.pointer_type(tl.float32))
    return matrix + offsets, tl.program_id(1).to(tl.int64) * element_count + offsets, offsets < element_count


@triton.jit
def _nesterov_kernel(velocities, gradients, out, grad_factor, momentum, element_count, tile_size: tl.constexpr):
    velocity_pointers, stacked_offsets, mask = _locate_tile(velocities, element_count, tile_size)
    gradient_pointers, _, _ = _locate_tile(gradients, element_count, tile_size)
    gradient = tl.load(gradient_pointers, mask) * tl.load(grad_factor)
    velocity = momentum * tl.load(velocity_pointers, mask) + gradient
    tl.store(velocity_pointers, velocity, mask)
    tl.store(out + stacked_offsets, velocity + gradient / momentum, mask)


@triton.jit
def _update_kernel(weights, updates, lr, scale, weight_decay, element_count, tile_size: tl.constexpr):
    weight_pointers, stacked_offsets, mask = _locate_tile(weights, element_count, tile_size)
    weight = tl.load(weight_pointers, mask)
    update = tl.load(updates + stacked_offsets, mask)
    tl.store(weight_pointers, weight - tl.load(lr) * (weight_decay * weight + scale * update), mask)


def _compute_grid(matrices: Sequence[Tensor]) -> tuple[int, int]:
    return ceil_div(matrices[0].numel(), TILE_SIZE), len(matrices)


def compute_nesterov_update(
    velocities: list[Tensor], gradients: list[Tensor], momentum: float, grad_factor: Tensor
) -> Tensor:
    """Updates `velocities` in place, and returns the stacked Nesterov updates divided by `momentum`.

    `gradients` are scaled by `grad_factor` first. On a GPU the result is in bf16, ready for orthogonalization.
    """
    example = gradients[0]
    out = example.new_empty(len(gradients), *example.shape, dtype=torch.bfloat16 if example.is_cuda else example.dtype)
    tables = _get_pointer_table(velocities), _get_pointer_table(gradients)
    _nesterov_kernel[_compute_grid(gradients)](*tables, out, grad_factor, momentum, example.numel(), TILE_SIZE)
    return out


def apply_update(weights: list[Tensor], updates: Tensor, lr: Tensor, scale: float, weight_decay: float) -> None:
    """weight −= lr · (weight_decay · weight + scale · update), in place, for the stacked `updates`."""
    _update_kernel[_compute_grid(weights)](
        _get_pointer_table(weights), updates.contiguous(), lr, scale, float(weight_decay), weights[0].numel(), TILE_SIZE
    )
