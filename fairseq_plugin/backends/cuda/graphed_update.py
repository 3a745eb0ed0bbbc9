"""A training update as CUDA graphs: one for each shape of batch, and one for the optimizer. None synchronizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.backends.cuda.fused_model import build_fused_model, compute_ragged_loss
from fairseq_plugin.backends.cuda.graphs import AsyncHostCopy, CudaGraphCache
from fairseq_plugin.backends.cuda.kernels import muon
from fairseq_plugin.backends.cuda.ragged import pack_pairs
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.probe import build_probe_tokens, require_close
from fairseq_plugin.backends.support import open_evaluation_mode
from fairseq_plugin.nn.transformer.model import Transformer

DTYPE = torch.bfloat16
PROBE_TOLERANCE = 0.05  # of the loss, the gradient norm and the optimizer's update, in bf16 against fp32
PROBE_LR = 0.01
PROBE_GRAD_FACTOR = 0.5
FUSED_UPDATE_KERNELS = muon.compute_nesterov_update, muon.apply_update


class Objective(NamedTuple):
    smoothing: float
    consistency: float
    clip_norm: float


class GraphedOptimizer(Protocol):
    """An optimizer whose step reads its scalars from tensors, so that a graph can replay it."""

    update_kernels: tuple[Callable[..., Tensor], Callable[..., None]]
    param_groups: list[dict[str, Any]]

    def __init__(self, groups: list[dict[str, Any]]) -> None: ...

    def step(self, *, grad_factor: Tensor | float, lr: Tensor | None = None) -> object: ...


@contextmanager
def _convert_kernel_errors() -> Iterator[None]:
    """Raises a failure to compile, capture or launch as UnsupportedNetworkError. Running out of memory is not one."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compilers raise errors of many types
        raise UnsupportedNetworkError(f"the fused kernels cannot run on this GPU: {error}") from error


def _measure_probe_updates(optimizer: GraphedOptimizer, device: torch.device, is_graphed: bool) -> Tensor:
    """Takes two steps with a copy of `optimizer`, from zero weights and with fixed gradients.

    Returns [2, weights]: each weight's norm, and its dot product with the normalized gradient. Muon's groups get one
    matrix of each shape, since Triton compiles for a shape. The other groups get a small vector.
    """
    generator = torch.Generator().manual_seed(0)
    groups = []
    for group in optimizer.param_groups:
        shapes = sorted({weight.shape for weight in group["params"]}) if group["blocks"] else [torch.Size([8])]
        groups.append({**group, "params": [torch.zeros(shape, device=device) for shape in shapes], "lr": PROBE_LR})
    weights = [weight for group in groups for weight in group["params"]]
    gradients = [torch.randn(weight.shape, generator=generator).to(device) for weight in weights]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    probe_optimizer = type(optimizer)(groups)
    if is_graphed:
        probe_optimizer.update_kernels = FUSED_UPDATE_KERNELS
    graphs = CudaGraphCache[object](device)
    for _ in range(2):  # the first step compiles the kernels, and the second captures and replays them
        if is_graphed:
            scalars = np.array([PROBE_GRAD_FACTOR, PROBE_LR], np.float32)
            graphs.run(lambda values: probe_optimizer.step(grad_factor=values[0], lr=values[1]), scalars)
        else:
            probe_optimizer.step(grad_factor=PROBE_GRAD_FACTOR)
    pairs = zip(weights, gradients, strict=True)
    projections = [(weight * gradient).sum() / gradient.norm() for weight, gradient in pairs]
    return torch.stack([torch.stack(torch._foreach_norm(weights)), torch.stack(projections)])


class GraphedUpdate:
    """Computes gradients on a bf16 copy of `network`, whose fp32 weights `optimizer` updates.

    `counter_count` is the length of the `counters` of each `step`. Raises UnsupportedNetworkError if the kernels cannot
    be compiled or captured on this GPU, or if they disagree with the eager modules or optimizer on a probe input.
    `add_batch` and `step` raise it too, with the weights and the optimizer's state unchanged.
    """

    def __init__(
        self, network: Transformer, optimizer: GraphedOptimizer, objective: Objective, counter_count: int
    ) -> None:
        self.compute_model = build_fused_model(network, DTYPE)
        self.optimizer = optimizer
        self.objective = objective
        parameter_pairs = zip(network.parameters(), self.compute_model.parameters(), strict=True)
        trainable_pairs = [pair for pair in parameter_pairs if pair[0].requires_grad]
        trainable_pairs.sort(key=lambda pair: pair[0].numel() % 8)  # odd sizes go last, so the others stay aligned
        self.master_weights: list[Tensor] = [master_weight for master_weight, _ in trainable_pairs]
        self.compute_weights: list[Tensor] = [compute_weight for _, compute_weight in trainable_pairs]
        self.device = self.master_weights[0].device
        self._compare_with_eager(network)
        self._compare_optimizer_with_eager()

        # Everything that is summed over batches and processes lies in one tensor, so one all-reduce carries it.
        sizes = [weight.numel() for weight in self.master_weights]
        self.reduce_buffer = self.master_weights[0].new_zeros(sum(sizes) + 2 + counter_count)
        self.flat_gradient, self.losses, self.counters = self.reduce_buffer.split([sum(sizes), 2, counter_count])
        self.gradients = list(map(Tensor.view_as, self.flat_gradient.split(sizes), self.master_weights, strict=True))
        self.has_gradient = False
        self.batch_graphs = CudaGraphCache[None](self.device)
        self.optimizer_graphs = CudaGraphCache[Tensor](self.device)
        self.eager_update_kernels = optimizer.update_kernels
        optimizer.update_kernels = FUSED_UPDATE_KERNELS

    def restore_optimizer(self) -> None:
        """Makes the optimizer usable for eager steps again."""
        self.optimizer.update_kernels = self.eager_update_kernels

    def _compare_optimizer_with_eager(self) -> None:
        expected = _measure_probe_updates(self.optimizer, self.device, is_graphed=False)
        with _convert_kernel_errors():
            actual = _measure_probe_updates(self.optimizer, self.device, is_graphed=True)
        require_close("the fused optimizer step", actual, expected, PROBE_TOLERANCE)

    def _compare_with_eager(self, network: Transformer) -> None:
        source = build_probe_tokens(network.encoder)
        target = build_probe_tokens(network.decoder)
        smoothing = self.objective.smoothing

        def compute_loss_and_gradient_norm(loss: Tensor, weights: Sequence[Tensor]) -> Tensor:
            gradients = [gradient.float() for gradient in torch.autograd.grad(loss, weights)]
            return torch.stack([loss.detach().float(), torch.nn.utils.get_total_norm(gradients)])

        def run_fused_model(*packed_batch: Tensor) -> Tensor:
            loss = compute_ragged_loss(self.compute_model, packed_batch, smoothing, consistency=0)
            return compute_loss_and_gradient_norm(loss.smoothed_loss, self.compute_weights)

        with open_evaluation_mode(network), open_evaluation_mode(self.compute_model):
            eager_loss = network.compute_loss(source, target, target, smoothing).smoothed_loss
            expected = compute_loss_and_gradient_norm(eager_loss, self.master_weights)
            del eager_loss  # its autograd graph would tie the weights to this stream
            packed_batch = pack_pairs(source.cpu().numpy(), target.cpu().numpy(), target.cpu().numpy())
            graphs = CudaGraphCache[Tensor](self.device)
            with _convert_kernel_errors():
                graphs.run(run_fused_model, *packed_batch)  # compiles the kernels
                actual = graphs.run(run_fused_model, *packed_batch)  # captures and replays them
        require_close("the fused loss", actual[0], expected[0], PROBE_TOLERANCE)
        require_close("the fused gradient norm", actual[1], expected[1], PROBE_TOLERANCE)

    def add_batch(self, source: Tensor, decoder_input: Tensor, target: Tensor) -> None:
        """Accumulates the gradient of a batch of padded token ids [B, T], which is still on the host."""
        # A graph overwrites the gradient, since most updates have one batch.
        previous_gradient = self.flat_gradient.clone() if self.has_gradient else None
        packed_batch = pack_pairs(source.numpy(), decoder_input.numpy(), target.numpy())
        with _convert_kernel_errors():
            self._run_batch_graph(packed_batch)
        if previous_gradient is not None:
            self.flat_gradient += previous_gradient
        self.has_gradient = True

    def _run_batch_graph(self, packed_batch: list[np.ndarray]) -> None:
        was_warmed_up = self.batch_graphs.is_warmed_up
        try:
            self.batch_graphs.run(self._compute_gradient, *packed_batch)
            if not was_warmed_up:
                torch.cuda.empty_cache()  # graphs cannot use the memory that the eager warm-up left in the cache
            return
        except torch.OutOfMemoryError:
            if not was_warmed_up:
                raise
        # The graphs of smaller batches may have fragmented the pool.
        self.batch_graphs.captured_graphs.clear()
        self.optimizer_graphs.captured_graphs.clear()
        torch.cuda.empty_cache()
        self.batch_graphs.run(self._compute_gradient, *packed_batch)

    def _compute_gradient(self, *packed_batch: Tensor) -> None:
        smoothing, consistency, _ = self.objective
        loss = compute_ragged_loss(self.compute_model, packed_batch, smoothing, consistency)
        torch._foreach_copy_(self.gradients, torch.autograd.grad(loss.smoothed_loss, self.compute_weights))
        self.losses += torch.stack([loss.smoothed_loss.detach(), loss.nll])

    def step(
        self, lr: float, counters: Sequence[float], all_reduce: Callable[[Tensor], object] | None = None
    ) -> AsyncHostCopy:
        """Updates the weights with the accumulated gradient divided by `counters[0]`, the sample size.

        `all_reduce` first sums the gradient and `counters` over all processes. The result holds the gradient norm, the
        smoothed loss, the NLL and the counters.
        """
        if not self.has_gradient:
            self.flat_gradient.zero_()
        self.has_gradient = False
        host_counters = torch.tensor(counters, dtype=torch.float32, pin_memory=self.counters.is_cuda)
        self.counters.copy_(host_counters, non_blocking=True)
        if all_reduce is not None:
            all_reduce(self.reduce_buffer)
        # A failed capture has run nothing. The eager first step may have, but its kernels have passed the probe.
        with _convert_kernel_errors() if self.optimizer_graphs.is_warmed_up else nullcontext():
            return AsyncHostCopy(self.optimizer_graphs.run(self._update_weights, np.array([lr], np.float32)))

    @torch.no_grad()
    def _update_weights(self, lr: Tensor) -> Tensor:
        grad_factor = 1 / self.counters[0].clamp(min=1)
        grad_norm = self.flat_gradient.norm() * grad_factor
        if self.objective.clip_norm > 0:
            grad_factor = grad_factor * (self.objective.clip_norm / (grad_norm + 1e-6)).clamp(max=1)
        for weight, gradient in zip(self.master_weights, self.gradients, strict=True):
            weight.grad = gradient
        self.optimizer.step(grad_factor=grad_factor, lr=lr[0])
        torch._foreach_copy_(self.compute_weights, self.master_weights)
        metrics = torch.cat([grad_norm[None], self.losses, self.counters])
        self.losses.zero_()
        return metrics
