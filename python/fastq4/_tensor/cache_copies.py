"""The copies of KV caches on GPUs that cannot use the CPU's memory.

The CPU's rows are always current, since a GPU sends back what it appends. A GPU's copy is current
up to the first row that was appended without it.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from .._core.arrays import Array


@dataclass
class CacheCopy:
    place: Any
    current_bytes: int = 0


_copies: dict[int, dict[object, CacheCopy]] = {}  # by the id of the keys or values, then by device


def find_copy(storage: object, device: object) -> CacheCopy | None:
    return _copies.get(id(storage), {}).get(device)


def add_copy(storage: Array, device: object, place: Any) -> CacheCopy:
    if id(storage) not in _copies:
        weakref.finalize(storage, _copies.pop, id(storage)).atexit = False
    copy = _copies.setdefault(id(storage), {})[device] = CacheCopy(place)
    return copy


def outdate_copies(keys: Array, values: Array, position: int) -> None:
    """Before every append, wherever it runs."""
    if not _copies:
        return
    for storage in (keys, values):
        for copy in list(_copies.get(id(storage), {}).values()):
            copy.current_bytes = min(copy.current_bytes, position * storage.strides[0])
