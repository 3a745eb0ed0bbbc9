"""Validation of the checkpoints that a fairseq command is about to load, run while its flags are parsed."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fairseq_plugin.checkpoint.files import read_state
from fairseq_plugin.utils.errors import InputError

# Other components of upstream fairseq pass strings from their config to eval().
TRUSTED_NAME_PATTERNS = {
    "task": r"notes_\w+|translation|language_modeling|masked_lm|sentence_prediction",
    "model": r"notes_\w+|lstm_lm|transformer_lm\w*",
    "criterion": r"notes_\w+|(label_smoothed_)?cross_entropy(_with_alignment)?|masked_lm|sentence_prediction"
    r"|adaptive_loss",
}


def validate_checkpoints(flags: Mapping[str, Any], command: str) -> None:
    """Raises InputError if a checkpoint named in `flags` is missing, corrupt or unsafe to load.

    `command` is "from_pretrained", or the suffix of a fairseq command, such as "train" for fairseq-train.
    """
    suffix = flags.get("checkpoint_suffix", "")
    model_paths = [path.replace(".pt", f"{suffix}.pt") for path in flags.get("path", "").split(os.pathsep) if path]
    for path in filter(None, [*model_paths, flags.get("finetune_from_model"), flags.get("lm_path")]):
        state = read_state(path)
        # In these cases, fairseq builds the components named in the stored config, and bypasses the notes_ task.
        if command in ("validate", "from_pretrained") or path == flags.get("lm_path"):
            _require_trusted_config(state, path)


def _to_mapping(section: Namespace | Mapping[str, Any] | None) -> Mapping[str, Any]:
    return vars(section) if isinstance(section, Namespace) else section or {}


def _require_trusted_config(state: Mapping[str, Any], path: str) -> None:
    for component, pattern in TRUSTED_NAME_PATTERNS.items():
        if state.get("args") is not None:  # a legacy checkpoint has one flat Namespace
            options = _to_mapping(state["args"])
            name = options.get("arch" if component == "model" else component)
        else:
            options = _to_mapping(_to_mapping(state.get("cfg")).get(component))
            name = options.get("_name")
        if not re.fullmatch(pattern, str(name)):
            raise InputError(
                f"cannot load {path} safely: its config names the {component} {name}, "
                f"which is not on the allow-list of notes_ tasks"
            )
        for option, value in options.items():
            if option.endswith("_cutoff") and not re.fullmatch(r"None|[\d, \[\]]*", str(value)):
                raise InputError(
                    f"cannot load {path} safely: {option} in its config is not a list of integers, "
                    "and fairseq would pass it to eval()"
                )
