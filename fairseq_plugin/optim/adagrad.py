"""`notes_adagrad`: row-wise Adagrad for embedding matrices, of which each batch updates few rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, List

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import register_optimizer
from omegaconf import II
from torch import Tensor

from fairseq_plugin.optim.eager import EagerOptimizer
from fairseq_plugin.optim.optimizers import DeferredScaling


def _get_sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distinct indices of the rows that have a gradient, and their values."""
    sparse = gradient if gradient.is_sparse else gradient.to_sparse(1)
    if not (sparse._indices()[0].diff() > 0).all():  # autograd drops the coalesced flag, and sorting again is slow
        sparse = sparse.coalesce()
    return sparse._indices()[0], sparse._values()


class RowAdagrad(EagerOptimizer):
    """row ← row − lr·g/√G, where G, the state "squares", sums the row's mean g² over all updates.

    Rare words therefore take large steps, and frequent words small ones.
    """

    @torch.no_grad()
    def step(self, closure: None = None, grad_factor: float = 1.0) -> None:  # type: ignore[override]
        """Updates the parameters as if their gradients had been multiplied by `grad_factor`."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update_rows(parameter, parameter.grad, group["lr"], grad_factor)

    def _update_rows(self, parameter: Tensor, gradient: Tensor, lr: float, grad_factor: float) -> None:
        if not self.state[parameter]:
            self.state[parameter]["squares"] = parameter.new_zeros(len(parameter))
        squares = self.state[parameter]["squares"]
        row_size = parameter[0].numel()
        row_indices, row_gradients = _get_sparse_rows(gradient)
        row_gradients = row_gradients.view(-1, row_size)
        squares.index_add_(0, row_indices, row_gradients.norm(dim=1).square_(), alpha=grad_factor**2 / row_size)
        step_sizes = squares[row_indices].add_(1e-20).rsqrt_().mul_(-lr * grad_factor)
        parameter.view(len(parameter), -1).index_add_(0, row_indices, row_gradients.mul_(step_sizes[:, None]))


@dataclass
class NotesAdagradConfig(FairseqDataclass):
    lr: List[float] = II("optimization.lr")


@register_optimizer("notes_adagrad", dataclass=NotesAdagradConfig)
class NotesAdagrad(DeferredScaling):
    def __init__(self, cfg: NotesAdagradConfig, params: Iterable[Tensor]) -> None:
        super().__init__(cfg)
        self._optimizer = RowAdagrad(params, self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return {"lr": self.cfg.lr[0]}

    def get_gradients(self) -> list[Tensor]:
        gradients = super().get_gradients()
        return [_get_sparse_rows(gradient)[1] if gradient.is_sparse else gradient for gradient in gradients]
