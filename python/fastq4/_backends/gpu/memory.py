"""Device buffers: those for the caller's arrays, which last as long as they do, and scratch."""

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._core.arrays import Array, owner_of
from ..._tensor.kv_state import CacheMemory
from .facts import Facts

T = TypeVar("T")

_KEPT_SCRATCH_BYTES = 256 << 20
_KEPT_FOR_EACH_ARRAY = 1024  # ranges of it, such as the experts of a stack
_KEPT_RECORDINGS = 1024
_UPLOAD_BYTES = 8 << 20  # at a time


class Place(NamedTuple):
    """Where an array's first element is, or would be. `address` is the same, if the CPU sees it."""

    buffer: Any
    offset: int
    address: int | None


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _is_on_the_heap(array: Array) -> bool:
    return isinstance(owner_of(array), np.ndarray | bytes | bytearray | CacheMemory)


class Memory:
    def __init__(self, native: Any, device: Any, facts: Facts) -> None:
        self._native, self._device, self._facts = native, device, facts
        self._kept: dict[int, tuple[weakref.ref[Array], dict[Hashable, Any]]] = {}
        self._recorded: OrderedDict[Hashable, tuple[Any, list[Any]]] = OrderedDict()
        self._reused: dict[str, tuple[int, Place]] = {}
        self.uploaded_bytes = 0
        self.upload_ns = 0  # spent on new weights: unpacking, wrapping and uploading
        # The most of one array that a launch can bind, even if it is rounded out to pages.
        self.operand_bytes = min(
            facts.max_operand_bytes, facts.max_buffer_bytes - 2 * max(facts.page_bytes, 16)
        )

    def kept_with(self, array: Array, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, once. The result goes when the array does, so it must not refer to it."""
        identity, kept = id(array), self._kept
        if identity not in kept:
            kept[identity] = weakref.ref(array, lambda _: kept.pop(identity, None)), {}
        values = kept[identity][1]
        if key not in values:
            if len(values) >= _KEPT_FOR_EACH_ARRAY:
                del values[next(iter(values))]
            values[key] = make()
        return values[key]

    def recorded(self, key: Hashable) -> Any:
        return self._recorded.get(key, (None,))[0]

    def keep_recorded(self, key: Hashable, value: Any, size: int, owners: Iterable[object]) -> None:
        """Until one of `owners` goes, or the scratch, of which it uses `size`, is replaced."""
        if size > _KEPT_SCRATCH_BYTES:
            return
        recorded = self._recorded

        def forget(_: object) -> None:
            recorded.pop(key, None)

        recorded[key] = value, [weakref.ref(owner, forget) for owner in owners]
        if len(recorded) > _KEPT_RECORDINGS:
            recorded.popitem(last=False)

    def wrap(self, array: Array, low: int, high: int) -> Place | None:
        """Bytes `low` to `high` from the array's first element, in place, if the device allows."""
        address, page = address_of(array), self._facts.page_bytes
        if not (page and (self._facts.wraps_files or _is_on_the_heap(array))):
            return None
        first = (address + low) // page * page
        size = -(-(address + high - first) // page) * page
        self._check_size(size)
        buffer = self._native.wrap(self._device, first, size)
        return None if buffer is None else Place(buffer, address - first, address)

    def allocate(self, low: int, high: int, is_staging: bool = False) -> Place:
        """Room for the same bytes, with the first element aligned."""
        low -= low % 16
        self._check_size(high - low)
        buffer, contents = self._native.allocate(self._device, high - low, is_staging)
        if buffer is None:
            raise MemoryError(f"the GPU has no room for {high - low:,} more bytes")
        return Place(buffer, -low, contents - low if contents else None)

    def upload(self, place: Place, array: Array, low: int, high: int) -> None:
        source, most = address_of(array), min(_UPLOAD_BYTES, self.operand_bytes)
        for first in range(low, high, most):
            size = min(high - first, most)
            if place.address is not None:
                ctypes.memmove(place.address + first, source + first, size)
            else:
                stop = self._reuse("upload", most, is_staging=True)
                ctypes.memmove(stop.address or 0, source + first, size)
                transfer = (stop.buffer, 0), (place.buffer, place.offset + first), size
                commands = self._native.Commands()
                self._native.Recording(commands, [], transfer, None, False).run(self._device)
            self.uploaded_bytes += size

    def scratch(self, size: int) -> Place:
        """For one run. It serves the next too, unless it is large."""
        return self._reuse("scratch", size, is_staging=False)

    def staging(self, size: int) -> Place:
        """The same, in memory that the CPU sees."""
        return self._reuse("staging", size, is_staging=True)

    def _reuse(self, purpose: str, size: int, is_staging: bool) -> Place:
        if size > _KEPT_SCRATCH_BYTES:
            return self.allocate(0, size, is_staging)
        if self._reused.get(purpose, (0,))[0] < size:
            if self._reused.pop(purpose, None):
                self._recorded.clear()
            # With room to grow, since new scratch makes every program record again.
            size = max(size, min(1 << (size - 1).bit_length(), self._facts.max_buffer_bytes))
            self._reused[purpose] = size, self.allocate(0, size, is_staging)
        return self._reused[purpose][1]

    def _check_size(self, size: int) -> None:
        if size > self._facts.max_buffer_bytes:
            raise too_large(size, self._facts.max_buffer_bytes)


def too_large(size: int, limit: int) -> MemoryError:
    return MemoryError(
        f"it needs a GPU buffer of {size:,} bytes, but this device's limit is {limit:,}; "
        "use a smaller batch or cache, and give large weights as a QTensor"
    )
