"""Reading the pickled DictConfig of a fairseq checkpoint from late 2020 as plain data, without running omegaconf."""

import re
from contextlib import AbstractContextManager
from typing import Any

import torch

STUBBED_GLOBALS = {
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.base": "Metadata ContainerMetadata",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    # The type annotations in the metadata. A subscripted type is pickled as a call of getitem.
    "typing": "Any Dict List Optional Union",
    "builtins": "bool dict float int list str type",
    "_operator": "getitem",
}
MAX_DEPTH = 32  # of nesting and interpolation, which a corrupt file can make cyclic


class OmegaconfStub:
    """Unpickled instead of each of STUBBED_GLOBALS. It receives the attributes, and has no behaviour."""

    def __init__(self, *args: object) -> None:
        pass


def _create_resolver_cache(*args: object) -> dict[str, Any]:
    return {}


def allow_omegaconf_stubs() -> AbstractContextManager[None]:
    """Returns a context in which torch.load(weights_only=True) reads a DictConfig as a tree of OmegaconfStub."""
    stubs: list[Any] = [
        (OmegaconfStub, f"{module}.{name}") for module, names in STUBBED_GLOBALS.items() for name in names.split()
    ]
    return torch.serialization.safe_globals([*stubs, (_create_resolver_cache, "collections.defaultdict")])


def _unwrap_node(node: Any) -> Any:
    return vars(node).get("_content", vars(node).get("_val")) if isinstance(node, OmegaconfStub) else node


def convert_to_plain_data(config: object) -> Any:
    """Converts a tree of OmegaconfStub to dicts and lists. Anything else is returned unchanged.

    An interpolation such as ${task.data} becomes the value at that path, and a missing value becomes None.
    """

    def convert_node(node: object, depth: int) -> Any:
        value = _unwrap_node(node)
        if depth > MAX_DEPTH or (isinstance(value, str) and value == "???"):
            return None
        if isinstance(value, dict):
            return {key: convert_node(child, depth + 1) for key, child in value.items()}
        if isinstance(value, list):
            return [convert_node(child, depth + 1) for child in value]
        if isinstance(value, str) and (match := re.fullmatch(r"\$\{([\w.]+)\}", value)):
            value = _unwrap_node(config)
            for key in match[1].split("."):
                value = _unwrap_node(value.get(key)) if isinstance(value, dict) else None
            return convert_node(value, depth + 1)
        return value

    return convert_node(config, 0) if isinstance(config, OmegaconfStub) else config
