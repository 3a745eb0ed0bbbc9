"""A safe reader for torch's serialization format before 1.6, which most of fairseq's pretrained models use."""

import os
import pickle
from io import BufferedIOBase
from typing import IO, Any, cast

import numpy as np
import torch
from torch._weights_only_unpickler import Unpickler

MAGIC_BYTES = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def is_legacy_format(file: IO[bytes]) -> bool:
    """Returns whether `file` starts with the legacy magic number, without changing the file position."""
    header = file.read(len(MAGIC_BYTES))
    file.seek(-len(header), os.SEEK_CUR)
    return header == MAGIC_BYTES


def load_legacy_checkpoint(file: IO[bytes]) -> Any:
    """Unpickles `file` under the rules of `weights_only=True`. Current torch reads this format only without them.

    The file holds five pickles, and then the element count and bytes of each storage.
    """
    storages: dict[str, tuple[np.ndarray, torch.TypedStorage]] = {}

    def allocate_storage(persistent_id: tuple[Any, ...]) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view_metadata = persistent_id
        if view_metadata is not None:
            raise pickle.UnpicklingError(f"storage {key} is a view of another storage, which is not supported")
        if key not in storages:
            # Allocated by numpy, so that the pickle cannot make torch resize it.
            buffer = np.zeros(element_count * storage_type.dtype.itemsize, np.uint8)
            untyped_storage = torch.from_numpy(buffer).untyped_storage()
            storage = torch.TypedStorage(wrap_storage=untyped_storage, dtype=storage_type.dtype, _internal=True)
            storages[key] = buffer, storage
        return storages[key][1]

    def read_pickle() -> Any:
        unpickler: Any = Unpickler(file, encoding="utf-8")
        unpickler.persistent_load = allocate_storage
        return unpickler.load()

    for _ in range(3):  # the magic number, the protocol version and the system information
        read_pickle()
    state = read_pickle()
    storage_keys = read_pickle()
    if sorted(storage_keys) != sorted(storages):
        raise pickle.UnpicklingError(
            f"the {len(storage_keys)} listed storage keys do not match the {len(storages)} that the tensors use"
        )
    for key in storage_keys:
        buffer, storage = storages[key]
        expected_header = (len(buffer) // storage.dtype.itemsize).to_bytes(8, "little")
        if file.read(8) != expected_header or cast(BufferedIOBase, file).readinto(buffer.data) != len(buffer):
            raise pickle.UnpicklingError(f"storage {key} is truncated; expected {len(buffer)} bytes")
    return state
