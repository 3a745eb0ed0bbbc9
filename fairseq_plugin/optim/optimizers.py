"""`notes_adamw` and `notes_muon`, as fairseq optimizers. Checkpoints store their class names."""

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, List

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II
from torch import Tensor

from fairseq_plugin.optim.muon import MuonAdamW
from fairseq_plugin.utils.errors import InputError

MATRIX_TAG_PREFIX = "layer_matrices_"
NEW_ROWS_TAG_PREFIX = "new_rows_"
NEW_ROWS_LR_FACTOR = 15  # raises a learning rate for fine-tuning to about that of training from scratch
WEIGHT_DECAY_HELP = "decoupled weight decay; not applied to biases or normalization weights"


def tag_matrix(parameter: Tensor, block_count: int) -> None:
    """Assigns `parameter`, a stack of `block_count` matrices, to Muon.

    Optimizers receive no parameter names, and `param_group` is the only attribute that --fp16 copies to fp32 weights.
    """
    parameter.param_group = f"{MATRIX_TAG_PREFIX}{block_count}"  # type: ignore[attr-defined]


def tag_new_rows(parameter: Tensor, row_count: int) -> None:
    """Marks the last `row_count` rows of `parameter` as untrained, so that `notes_adamw` updates them faster."""
    parameter.param_group = f"{NEW_ROWS_TAG_PREFIX}{row_count}"  # type: ignore[attr-defined]


def _parse_tag(parameter: Tensor, prefix: str) -> int:
    """Returns the number in the tag of `parameter`, or 0 unless that starts with `prefix`."""
    tag = getattr(parameter, "param_group", "")
    return int(tag.removeprefix(prefix)) if tag.startswith(prefix) else 0


@dataclass
class NotesAdamWConfig(FairseqDataclass):
    adam_betas: Any = field(default="(0.9, 0.98)", metadata={"help": "AdamW's betas"})
    adam_eps: float = field(default=1e-8, metadata={"help": "AdamW's epsilon"})
    weight_decay: float = field(default=0.01, metadata={"help": WEIGHT_DECAY_HELP})
    lr: List[float] = II("optimization.lr")


@dataclass
class NotesMuonConfig(NotesAdamWConfig):
    weight_decay: float = field(default=0.15, metadata={"help": WEIGHT_DECAY_HELP})
    muon_momentum: float = field(default=0.95, metadata={"help": "Muon's momentum"})
    adam_lr_scale: float = field(default=1.0, metadata={"help": "AdamW's learning rate, as a multiple of --lr"})


class DeferredScaling(FairseqOptimizer):
    """Gradient scaling and clipping only update `grad_factor`, which `step` applies. That saves two passes."""

    grad_factor = 1.0
    has_overflowed = False
    _step_supports_amp_scaling = True  # --amp unscales the gradients before the step, and would otherwise do so again

    def get_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.params if parameter.grad is not None]

    def multiply_grads(self, c: float | Tensor) -> None:
        self.grad_factor *= float(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        norm = torch.stack(torch._foreach_norm(self.get_gradients())).norm() * self.grad_factor
        if aggregate_norm_fn is not None:
            norm = aggregate_norm_fn(norm)
        norm_value = float(norm)
        self.has_overflowed = not math.isfinite(norm_value)
        if max_norm > 0 and not self.has_overflowed:
            self.grad_factor *= min(1.0, max_norm / (norm_value + 1e-6))
        return norm

    def step(self, closure: None = None, scale: float = 1.0, groups: object = None) -> None:
        if not self.has_overflowed:
            self._optimizer.step(grad_factor=self.grad_factor / scale)
        self.grad_factor = 1.0

    def zero_grad(self) -> None:
        for parameter in self.params:
            parameter.grad = None
        self.grad_factor = 1.0


@register_optimizer("notes_adamw", dataclass=NotesAdamWConfig)
class NotesAdamW(DeferredScaling):
    """Fused AdamW, with weight decay on matrices only."""

    def __init__(self, cfg: NotesAdamWConfig, params: Iterable[Tensor]) -> None:
        super().__init__(cfg)
        grouped_parameters = defaultdict(list)
        for parameter in params:
            grouped_parameters[self.get_muon_block_count(parameter), parameter.dim() > 1].append(parameter)
        groups = [
            {
                "params": parameters,
                "blocks": block_count,
                "weight_decay": cfg.weight_decay if is_matrix else 0.0,
                "lr_scale": 1.0 if block_count else self.get_adam_lr_scale(),
            }
            for (block_count, is_matrix), parameters in grouped_parameters.items()
        ]
        self._optimizer = MuonAdamW(groups, **self.optimizer_config)
        for parameter in self.params:
            if row_count := self.get_new_row_count(parameter):
                self._optimizer.scale_row_updates(parameter, row_count, NEW_ROWS_LR_FACTOR)

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: dict[str, Any] | None = None) -> None:
        """Restores the state but not the hyperparameters, so that a new --weight-decay or --adam-betas takes effect."""
        current_groups = self._optimizer.state_dict()["param_groups"]
        if [group["params"] for group in current_groups] != [group["params"] for group in state_dict["param_groups"]]:
            raise InputError(
                "the optimizer state in --save-dir is for a different set of trainable parameters; "
                "pass the same --freeze-* flags as that run, or add --reset-optimizer"
            )
        super().load_state_dict({**state_dict, "param_groups": current_groups}, optimizer_overrides)

    def get_muon_block_count(self, parameter: Tensor) -> int:
        """Returns the number of stacked matrices that Muon updates in `parameter`, or 0 if AdamW updates it."""
        return 0

    def get_new_row_count(self, parameter: Tensor) -> int:
        """Returns the number of last rows of `parameter` that get NEW_ROWS_LR_FACTOR times the learning rate."""
        return _parse_tag(parameter, NEW_ROWS_TAG_PREFIX)

    def get_adam_lr_scale(self) -> float:
        return 1.0

    @property
    def optimizer_config(self) -> dict[str, Any]:
        betas = self.cfg.adam_betas
        betas = ast.literal_eval(betas) if isinstance(betas, str) else betas
        return {"lr": self.cfg.lr[0], "betas": tuple(betas), "eps": self.cfg.adam_eps}


@register_optimizer("notes_muon", dataclass=NotesMuonConfig)
class NotesMuon(NotesAdamW):
    """Muon on the parameters marked by `tag_matrix`, and AdamW on the rest. Upstream fairseq models get only AdamW."""

    def get_muon_block_count(self, parameter: Tensor) -> int:
        return _parse_tag(parameter, MATRIX_TAG_PREFIX)

    def get_new_row_count(self, parameter: Tensor) -> int:
        return 0  # Muon's learning rate is not lowered for fine-tuning

    def get_adam_lr_scale(self) -> float:
        return self.cfg.adam_lr_scale

    @property
    def optimizer_config(self) -> dict[str, Any]:
        return {**super().optimizer_config, "momentum": self.cfg.muon_momentum}
