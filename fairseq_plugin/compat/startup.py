"""Start-up hook: makes `import fairseq` work, which happens before --user-dir is read.

setup.py installs this file as the top-level module `fairseq_plugin_startup`, with a .pth file that calls
`install`. Every Python program in the environment runs it, so it imports nothing until fairseq or hydra is imported.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    ExecModule = Callable[[ModuleType], None]


def allow_configs_as_defaults(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: Python 3.11+ rejects unhashable dataclass defaults, and these modules nest their configs that way."""
    import builtins

    def build_hashable_class(*args: Any, **kwargs: Any) -> type:
        new_class = builtins.__build_class__(*args, **kwargs)
        new_class.__hash__ = object.__hash__
        return new_class

    # The module gets a private copy of the builtins, so that no other module's classes change.
    vars(module)["__builtins__"] = {**vars(builtins), "__build_class__": build_hashable_class}
    exec_module(module)


def restore_find_module(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: Python 3.12 removed `find_module`, with which hydra loads its own plugins."""
    import importlib
    import pkgutil
    from types import SimpleNamespace

    def walk_packages(*args: Any, **kwargs: Any) -> list[tuple[Any, str, bool]]:
        finder = SimpleNamespace(find_module=lambda name: SimpleNamespace(load_module=importlib.import_module))
        return [(finder, module_info.name, module_info.ispkg) for module_info in pkgutil.walk_packages(*args, **kwargs)]

    exec_module(module)
    vars(module)["pkgutil"] = SimpleNamespace(walk_packages=walk_packages)


def restore_typing_io(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: Python 3.13 removed `typing.io`, which hydra's parser of overrides imports."""
    import builtins

    def import_module(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        return builtins.__import__("typing" if name == "typing.io" else name, *args, **kwargs)

    vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_module}
    exec_module(module)


def stub_torchscript(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: torch removed `torch.jit.script`, which here decorates functions that also run as plain Python."""
    import torch

    if hasattr(torch.jit, "script"):
        return exec_module(module)
    vars(torch.jit)["script"] = lambda function: function
    try:
        exec_module(module)
    finally:
        del vars(torch.jit)["script"]


def unwrap_optional_types(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: fairseq detects an optional flag by its type's repr, and Python 3.14 prints Optional[X] as X | None."""
    from typing import get_args

    exec_module(module)
    upstream_interpret = module.interpret_dc_type

    def interpret_field_type(field_type: object) -> object:
        type_arguments = get_args(field_type)
        return type_arguments[0] if type(None) in type_arguments else upstream_interpret(field_type)

    vars(module)["interpret_dc_type"] = interpret_field_type


def apply_patches(exec_module: ExecModule, module: ModuleType) -> None:
    """Calls `compat.patch_fairseq` once fairseq is imported, so that its commands also work without --user-dir."""
    import importlib.util
    import os

    exec_module(module)
    plugin_spec = importlib.util.find_spec("fairseq_plugin")
    if plugin_spec is None or plugin_spec.origin is None:
        return
    # Loaded under another name: importing fairseq_plugin itself is left to --user-dir.
    path = os.path.join(os.path.dirname(plugin_spec.origin), "compat", "__init__.py")
    spec = importlib.util.spec_from_file_location("fairseq_plugin_compat", path)
    assert spec is not None and spec.loader is not None
    compat = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compat)
    compat.patch_fairseq()


def suppress_import_log(exec_module: ExecModule, module: ModuleType) -> None:
    """Bug: in every command, this module logs a request to install tensorboardX, which only speech tasks need."""
    import logging

    logger = logging.getLogger(module.__name__)
    logger.disabled = True
    exec_module(module)
    logger.disabled = False


def pause_garbage_collection(exec_module: ExecModule, module: ModuleType) -> None:
    """Speed: a command's imports create many objects and no garbage, and each full collection would traverse them."""
    import gc

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        exec_module(module)
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


IMPORT_WRAPPERS = {
    "fairseq": apply_patches,
    "fairseq.tasks.text_to_speech": suppress_import_log,
    "fairseq.models.model_utils": stub_torchscript,
    "fairseq.dataclass.utils": unwrap_optional_types,
    "hydra.core.plugins": restore_find_module,
    **dict.fromkeys(
        ("hydra.conf", "fairseq.dataclass.configs", "fairseq.models.transformer.transformer_config"),
        allow_configs_as_defaults,
    ),
    **dict.fromkeys(("antlr4.Lexer", "antlr4.Parser", "hydra.grammar.gen.OverrideLexer"), restore_typing_io),
    **dict.fromkeys(
        ("fairseq_cli.generate", "fairseq_cli.interactive", "fairseq_cli.eval_lm"), pause_garbage_collection
    ),
}


class WrappedLoader:
    """A proxy that wraps one import. The loader itself is not modified, because other modules may share it."""

    def __init__(self, loader: Loader, wrapper: Callable[[ExecModule, ModuleType], None]) -> None:
        self.loader = loader
        self.wrapper = wrapper

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.wrapper(self.loader.exec_module, module)


class PatchingFinder:
    """A meta path finder that delegates to the other finders, and wraps the modules in `IMPORT_WRAPPERS`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "omegaconf":
            # hydra imports omegaconf before its configs, which pytest's finder would load if it stayed first.
            sys.meta_path.remove(self)
            sys.meta_path.insert(0, self)
        if name not in IMPORT_WRAPPERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = WrappedLoader(spec.loader, IMPORT_WRAPPERS[name])  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    """Adds the finder to `sys.meta_path`. Installed .pth files call it by this name."""
    if not any(isinstance(finder, PatchingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, PatchingFinder())
