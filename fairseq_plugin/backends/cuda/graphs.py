"""CUDA graphs. Python takes longer to launch a step's kernels than a GPU to run them, and a graph is one launch."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT_BYTES = 16
# All graphs of a device share a memory pool, so a result is valid only until the next replay of any of them.
CUDA_GRAPH_LOCK = threading.RLock()

type CaptureErrorHandler = Callable[[RuntimeError], None]


class _CaptureContext:
    """The side stream and the memory pool on which all graphs of `device` are captured."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.live_graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def capture_graph[Result](self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """torch.cuda.graph would also synchronize the device and empty the allocator's cache at every capture."""
        graph = torch.cuda.CUDAGraph()
        pool_owner = next(iter(self.live_graphs), None)
        was_gc_enabled = gc.isenabled()
        current_stream = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current_stream)  # a capture first resets the random seed that running graphs read
        with torch.cuda.stream(self.stream):
            with torch.inference_mode(False):  # the generator state that this creates must also serve training
                graph.capture_begin(pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local")
            gc.disable()  # freeing another graph would invalidate the capture
            try:
                result = function()
            finally:
                try:
                    graph.capture_end()
                finally:
                    if was_gc_enabled:
                        gc.enable()
        current_stream.wait_stream(self.stream)
        self.live_graphs.add(graph)
        return graph, result


_get_capture_context = functools.cache(_CaptureContext)


def capture_cuda_graph[Result](function: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Captures the kernels that `function` launches, without running them. The returned function replays them."""
    graph, result = _get_capture_context(device).capture_graph(function)

    def replay_graph() -> Result:
        graph.replay()
        return result

    return replay_graph


class _StaticInputs:
    """Tensors with the shapes of `arrays`, at fixed addresses on `device`. One asynchronous copy fills them all."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        ends = np.cumsum([array.nbytes + -array.nbytes % ALIGNMENT_BYTES for array in arrays]).tolist()
        starts = [0, *ends[:-1]]
        self.byte_ranges = [slice(start, start + array.nbytes) for start, array in zip(starts, arrays, strict=True)]
        self.buffer = torch.empty(ends[-1], dtype=torch.uint8, device=device)
        self.tensors = [
            self.buffer[byte_range].view(torch.from_numpy(array).dtype).view(array.shape)
            for byte_range, array in zip(self.byte_ranges, arrays, strict=True)
        ]

    def copy_from(self, arrays: Sequence[np.ndarray]) -> None:
        staging_buffer = torch.empty(self.buffer.shape, dtype=torch.uint8, pin_memory=self.buffer.is_cuda)
        host_bytes = staging_buffer.numpy()
        for byte_range, array in zip(self.byte_ranges, arrays, strict=True):
            host_bytes[byte_range] = array.ravel().view(np.uint8)
        self.buffer.copy_(staging_buffer, non_blocking=True)


class CudaGraphCache[Result]:
    """The graphs of one function, one for each set of input shapes.

    With `on_capture_error`, a failed capture is passed to it instead of being raised, and those shapes run eagerly.
    """

    def __init__(self, device: torch.device, on_capture_error: CaptureErrorHandler | None = None) -> None:
        self.device = device
        self.on_capture_error = on_capture_error
        self.is_warmed_up = False
        self.captured_graphs: dict[tuple[tuple[int, ...], ...], tuple[_StaticInputs, Callable[[], Result]]] = {}

    def run(self, function: Callable[..., Result], *arrays: np.ndarray) -> Result:
        """Calls `function` with `arrays` as tensors on the device, by replaying a graph.

        `function` must not synchronize with the GPU, and every other tensor that it reads must keep its address. The
        first call runs eagerly, since libraries cannot initialize themselves during a capture.
        """
        shapes = tuple(array.shape for array in arrays)
        if shapes in self.captured_graphs:
            inputs, run_step = self.captured_graphs[shapes]
        else:
            inputs = _StaticInputs(arrays, self.device)
            run_step = functools.partial(function, *inputs.tensors)
            if self.is_warmed_up:
                try:
                    run_step = capture_cuda_graph(run_step, self.device)
                except RuntimeError as error:
                    if self.on_capture_error is None or isinstance(error, torch.OutOfMemoryError):
                        raise
                    self.on_capture_error(error)
                self.captured_graphs[shapes] = inputs, run_step
            self.is_warmed_up = True
        inputs.copy_from(arrays)
        return run_step()


class AsyncHostCopy:
    """Starts copying `values` from the device, without waiting for the kernels that compute them."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True, copy=True)
        self.copy_event = torch.get_device_module(values.device).Event()
        self.copy_event.record()

    def wait_for_values(self) -> list[float]:
        self.copy_event.synchronize()
        return self.values.tolist()
