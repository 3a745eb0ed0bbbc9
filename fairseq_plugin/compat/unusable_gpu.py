"""Hides a GPU that this build of torch has no kernels for.

torch reports such a GPU as available, and fairseq then launches kernels on it, in some places even under --cpu.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from fairseq_plugin.utils.errors import InputError

logger = logging.getLogger(__name__)

GPU_FLAG_NAMES = "fp16", "memory_efficient_fp16", "amp"


def find_gpu_error(index: int) -> str | None:
    """Returns the error of a kernel launch on GPU `index`, or None if it works.

    A launch creates a CUDA context, which the parent of spawned workers must not hold. It is therefore skipped if torch
    lists an architecture that is binary compatible with the GPU's.
    """
    try:
        major, minor = torch.cuda.get_device_capability(index)
        compatible_names = {f"sm_{major}{earlier_minor}" for earlier_minor in range(minor + 1)}
        if compatible_names.isdisjoint(torch.cuda.get_arch_list()):
            torch.ones(1, device=f"cuda:{index}").add_(1)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def hide_unusable_gpu(flags: Mapping[str, Any]) -> bool:
    """Makes this process run on the CPU if torch cannot use its GPU, and returns whether it did so.

    `flags` are fairseq's, by argparse destination. Raises InputError if they ask for a run that suits only a GPU.
    """
    if not torch.cuda.is_available():
        return False
    index = int(os.environ.get("LOCAL_RANK") or flags.get("device_id", 0)) % torch.cuda.device_count()
    if (reason := find_gpu_error(index)) is None:
        return False
    if not flags.get("cpu"):
        gpu_requests = [f"--{name.replace('_', '-')}" for name in GPU_FLAG_NAMES if flags.get(name)]
        if int(os.environ.get("WORLD_SIZE") or flags.get("distributed_world_size", 1)) > 1:
            gpu_requests.append("a distributed run")
        if gpu_requests:
            raise InputError(
                f"{gpu_requests[0]} needs a GPU, but torch {torch.__version__} cannot use cuda:{index} ({reason}); "
                "install a build of torch that supports it, or pass --cpu"
            )
        logger.warning("running on the CPU, since torch cannot use the GPU: %s", reason)
    torch.cuda.is_available = lambda: False
    return True
