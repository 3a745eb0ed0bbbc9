"""Trains only the last rows of a frozen embedding matrix or output layer: those of the tokens added to a vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fairseq_plugin.nn.ops import AutogradContext
from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.utils.errors import InputError

ROWS_PREFIX = "trainable_"


class _OverwriteLastRows(torch.autograd.Function):
    """Concat(frozen[:−n], rows) for n `rows`. It uses the storage of `frozen`, so that only n rows are copied."""

    @staticmethod
    def forward(ctx: AutogradContext, frozen: Tensor, rows: Tensor) -> Tensor:
        ctx.row_count = len(rows)
        frozen.data[-len(rows) :] = rows
        return frozen.data

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad[-ctx.row_count :].clone()


class TrainableRowsModule(nn.Module):
    """A module whose parameter `trainable_weight` replaces the last rows of its frozen `weight`; likewise for `bias`.

    The optimizer has state for those rows only. Both the attribute `weight` and the state dict give the whole matrix.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        rows = self._parameters.get(ROWS_PREFIX + name)
        return value if rows is None else _OverwriteLastRows.apply(value, rows)

    def __setattr__(self, name: str, value: Any) -> None:
        """Ignores an alias of the current matrix, which fairseq's Trainer assigns to each module that shares it."""
        if ROWS_PREFIX + name not in self._parameters or value.data_ptr() != getattr(self, name).data_ptr():
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not None and not name.startswith(ROWS_PREFIX):
                destination[prefix + name] = getattr(self, name).detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        last_rows = {
            prefix + name: state_dict[key][-len(rows) :]
            for name, rows in self._parameters.items()
            if rows is not None
            and name.startswith(ROWS_PREFIX)
            and (key := prefix + name.removeprefix(ROWS_PREFIX)) in state_dict
        }
        super()._load_from_state_dict(state_dict | last_rows, prefix, *args)


class _TrainableRowsEmbedding(TrainableRowsModule, nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        """Looks the trainable rows up separately, since the gradient of one lookup would have a row for each token."""
        weight, rows = self.weight.detach(), self.trainable_weight
        row_indices = tokens - (len(weight) - len(rows))
        is_trainable = row_indices[..., None] >= 0
        return torch.where(is_trainable, F.embedding(row_indices.clamp(min=0), rows), F.embedding(tokens, weight))


class _TrainableRowsLinear(TrainableRowsModule, Linear):
    pass


# By exact class, since a subclass may compute something else.
TRAINABLE_ROWS_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: _TrainableRowsEmbedding,
    Linear: _TrainableRowsLinear,
}


def attach_trainable_rows(module: nn.Module, name: str, rows: nn.Parameter) -> None:
    """Makes `rows` the last rows of the frozen parameter `name` of `module`. Tied modules must get the same `rows`."""
    if not isinstance(module, TrainableRowsModule):
        if type(module) not in TRAINABLE_ROWS_CLASSES:
            raise InputError(
                f"the rows of new tokens cannot train in a frozen {type(module).__qualname__}; "
                "train the whole model, or prepare the data with --no-extend-vocab"
            )
        module.__class__ = TRAINABLE_ROWS_CLASSES[type(module)]
    module.register_parameter(ROWS_PREFIX + name, rows)
