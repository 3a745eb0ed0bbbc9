"""The CPU that kernels are compiled for."""

import functools
import os

import llvmlite.binding as llvm


@functools.cache
def get_target_features() -> frozenset[str]:
    """Returns LLVM's names of the instruction sets that Numba may use, without importing it."""
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        return frozenset()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else llvm.get_host_cpu_features().flatten()
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))
