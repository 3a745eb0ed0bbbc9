"""Declares the register tile of `panel_matmul` without importing Numba. `panel_codegen` implements it."""

import numpy as np

from fairseq_plugin.utils.simd import LANES, Scalar

PANEL_WIDTH = 4 * LANES


def get_tile_row_count() -> Scalar:
    """In compiled code, returns the number of rows whose accumulators fit in the vector registers."""


def multiply_tile(
    x: np.ndarray,
    quant_params: np.ndarray,
    panels: np.ndarray,
    channel_params: np.ndarray,
    residual: np.ndarray,
    y: np.ndarray,
    has_relu: int,
    panel: int,
    row: int,
    row_count: int,
    prefetch_address: Scalar,
    prefetch_stride: int,
) -> None:
    """In compiled code, computes the columns of `panel` for `row_count` rows from `row`, as `multiply_panels` defines.

    It also prefetches from the panel at `prefetch_address`, in as many sequential streams as a row has cache lines,
    since several get more bandwidth than one. Each stream advances by `prefetch_stride` bytes per row.
    """
