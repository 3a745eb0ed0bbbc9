"""A disk cache of kernels as object code, which llvmlite loads in a fraction of the time that importing Numba takes.

The cache belongs to the user, as Numba's own does. A model directory never supplies object code.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import xxhash

from fairseq_plugin.utils.user_cache import get_user_cache_directory

_RUNTIME_DIRECTORY = Path(__file__).parent
_UTILS_DIRECTORY = _RUNTIME_DIRECTORY.parents[2] / "utils"
_SHARED_SOURCE_NAMES = "jit.py", "kernels.py", "simd.py", "simd_codegen.py"
# Numba's extension modules that define the helper functions of its generated code, by the prefix of their symbols.
_HELPER_MODULES = {"numba_": "numba._helperlib", "NRT_": "numba.core.runtime._nrt_python"}

_lock = threading.Lock()
_code_owners: list[object] = []  # machine code lives as long as the object that loaded it


class CompiledFunction(NamedTuple):
    """A C function that Numba has just compiled."""

    address: int
    owner: object
    symbol: str
    external_symbols: list[str]
    object_code: bytes


def _get_numba_directory() -> Path:
    spec = importlib.util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'numba'", name="numba")
    return Path(spec.origin).parent


@functools.cache
def describe_target() -> str:
    """Everything besides the source code that affects the machine code."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_") and "CACHE" not in item[0])
    features = llvm.get_host_cpu_features().flatten()
    return repr((sys.version, llvmlite.__version__, llvm.get_host_cpu_name(), features, settings, __file__))


@functools.cache
def _compute_runtime_checksum() -> bytes:
    paths = [*sorted(_RUNTIME_DIRECTORY.glob("*.py")), *(_UTILS_DIRECTORY / name for name in _SHARED_SOURCE_NAMES)]
    return xxhash.xxh3_128_digest(b"".join(map(Path.read_bytes, [*paths, _get_numba_directory() / "_version.py"])))


def list_cache_directories() -> list[Path]:
    """Returns the directories that are searched for an entry. The first one that is writable receives new entries."""
    if directory := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(directory, "fairseq-plugin")]
    user_directory = get_user_cache_directory()
    return [_RUNTIME_DIRECTORY / "__pycache__", *([user_directory] if user_directory else [])]


@functools.cache
def _load_helper_addresses(module_name: str) -> dict[str, int]:
    """Loads one of Numba's extension modules without its package, and returns its table of C functions."""
    module = sys.modules.get(module_name)
    if module is None:
        directory = _get_numba_directory().joinpath(*module_name.split(".")[1:-1])
        spec = importlib.machinery.PathFinder.find_spec(module_name, [str(directory)])
        if spec is None:
            return {}
        module = importlib.util.module_from_spec(spec)
        sys.modules.pop(module_name, None)  # so that a later import binds it to its package
    return module.c_helpers


def _resolve_symbol(symbol: str) -> bool:
    """Makes `symbol` known to LLVM, which would abort the process on an undefined one. Returns False if it is."""
    if llvm.address_of_symbol(symbol) or hasattr(ctypes.pythonapi, symbol):
        return True
    for prefix, module_name in _HELPER_MODULES.items():
        if symbol.startswith(prefix) and (address := _load_helper_addresses(module_name).get(symbol[len(prefix) :])):
            llvm.add_symbol(symbol, address)
            return True
    return False


def _load_entry(path: Path, source_checksum: bytes) -> int:
    """Returns the address of the function in the file `path`, or 0 if it is missing, outdated or corrupt."""
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return 0
    if checksum.decode("latin-1") != xxhash.xxh3_128_hexdigest(source_checksum + payload):
        return 0
    header, _, object_code = payload.partition(b"\n")
    symbol, *external_symbols = json.loads(header)
    if not all(map(_resolve_symbol, external_symbols)):
        return 0
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target_machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _code_owners.append(engine)
    return engine.get_function_address(symbol)


def _save_entry(paths: list[Path], source_checksum: bytes, function: CompiledFunction) -> None:
    payload = json.dumps([function.symbol, *function.external_symbols]).encode() + b"\n" + function.object_code
    for path in paths:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as temp_directory:
                temp_path = Path(temp_directory, path.name)
                temp_path.write_bytes(xxhash.xxh3_128_hexdigest(source_checksum + payload).encode() + b"\n" + payload)
                temp_path.replace(path)
            return


def load_or_compile(function: Callable[..., object], variant: str, compile: Callable[[], CompiledFunction]) -> int:
    """Returns the address of the machine code of `function`, and calls `compile` if the cache has none.

    `variant` distinguishes its specializations. An entry is outdated by an edit to the runtime or to its own file.
    """
    source_path = Path(function.__code__.co_filename)
    with _lock:
        paths: list[Path] = []
        source_checksum = b""
        if source_path.is_file() and not function.__closure__:
            source_checksum = _compute_runtime_checksum() + xxhash.xxh3_128_digest(source_path.read_bytes())
            key = repr((str(source_path), function.__qualname__, variant, describe_target())).encode()
            name = f"{function.__name__}-{xxhash.xxh3_64_hexdigest(key)}.kernel"
            paths = [directory / name for directory in list_cache_directories()]
        for path in paths:
            if address := _load_entry(path, source_checksum):
                return address
        compiled = compile()
        _code_owners.append(compiled.owner)
        _save_entry(paths, source_checksum, compiled)
        return compiled.address
