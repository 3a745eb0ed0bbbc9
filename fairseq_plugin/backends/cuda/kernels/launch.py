"""Sizes and options for kernel launches. It does not import Triton, so decoding can use it too."""

import torch


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(size: int, minimum: int = 1) -> int:
    return 1 << (max(size, minimum) - 1).bit_length()


def build_register_options(max_registers: int) -> dict[str, int]:
    """Launch options that cap each thread's registers. Triton's ROCm backend has no such option."""
    return {} if torch.version.hip else {"maxnreg": max_registers}
