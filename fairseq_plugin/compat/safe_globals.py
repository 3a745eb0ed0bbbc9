"""The allow-list under which torch.load(weights_only=True) reads fairseq's checkpoints."""

import argparse
from typing import Any

import numpy as np
import torch


class LegacyMeter:
    """A stub that is unpickled instead of a fairseq meter. It receives the attributes, and has no behaviour."""


def allow_checkpoint_types() -> None:
    """Bug: torch 2.6 and later reject the Namespace configs and the numpy values that fairseq saves.

    Only plain data types are allowed; none of them runs code when it is unpickled.
    """
    safe_globals: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    safe_globals += [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    for example_value in (np.empty(0), np.int64(0)):
        constructor: Any = example_value.__reduce__()[0]
        for package in ("numpy.core", "numpy._core"):  # as pickled by numpy 1 and by numpy 2
            safe_globals.append((constructor, f"{package}.multiarray.{constructor.__name__}"))
    # Before 2020, fairseq pickled the meter objects themselves.
    for class_name in ("AverageMeter", "TimeMeter", "StopwatchMeter"):
        for module_name in ("fairseq.meters", "fairseq.logging.meters"):
            safe_globals.append((LegacyMeter, f"{module_name}.{class_name}"))
    torch.serialization.add_safe_globals(safe_globals)
