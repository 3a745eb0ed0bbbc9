"""These tests use a GPU if there is one. Otherwise Triton interprets its kernels, and graphs are simulated."""

import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

SYNCHRONIZING_OPS = "_local_scalar_dense", "nonzero", "masked_select"


class OperationTrace(TorchDispatchMode):
    """Records what a graph would freeze: each operation, the shapes of its tensors, and its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.__name__.split(".")[0] not in SYNCHRONIZING_OPS, f"{operation} would synchronize"
        arguments = (getattr(leaf, "shape", leaf) for leaf in tree_leaves((args, kwargs)))
        self.calls.append((operation, [value for value in arguments if isinstance(value, int | float | torch.Size)]))
        return operation(*args, **(kwargs or {}))


def simulate_graph_capture(function, device):
    traces = []

    def replay_graph():
        with OperationTrace() as trace:
            result = function()
        traces.append(trace.calls)
        assert trace.calls == traces[0], "a graph would not follow this change"
        return result

    return replay_graph


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr("fairseq_plugin.backends.cuda.graphs.capture_cuda_graph", simulate_graph_capture)
    return torch.device("cpu")


@pytest.fixture
def dtype(device):
    """Triton's interpreter has no bf16."""
    pytest.importorskip("triton")
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def assert_tensors_close(dtype):
    def assert_close(actual_tree, expected_tree):
        for actual, expected in zip(tree_leaves(actual_tree), tree_leaves(expected_tree), strict=True):
            error = (actual.cpu().double() - expected.cpu().double()).norm()
            assert error <= (1e-4 if dtype == torch.float32 else 0.02) * expected.double().norm().cpu() + 1e-6

    return assert_close


@pytest.fixture
def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
