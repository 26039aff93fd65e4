"""Allocates device buffers, and caches each for as long as the array that it serves is alive."""

import ctypes
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._core.arrays import Array, owner_of
from ..._tensor.kv_state import CacheMemory
from .properties import DeviceProperties

T = TypeVar("T")

_MAX_CACHED_SCRATCH_BYTES = 256 << 20
_MAX_ENTRIES_PER_ARRAY = 1024  # one for each range that is bound, such as each expert of a stack
_MAX_RECORDINGS = 1024
_UPLOAD_CHUNK_BYTES = 8 << 20


class BufferView(NamedTuple):
    """The location of an array's first element in a device buffer.

    If the buffer holds only some later rows of the array, `offset` is negative.
    """

    buffer: Any
    offset: int
    host_address: int | None  # of the same element, if the CPU can map the buffer

    def from_byte(self, first: int) -> "BufferView":
        address = None if self.host_address is None else self.host_address + first
        return BufferView(self.buffer, self.offset + first, address)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _is_heap_memory(array: Array) -> bool:
    """False for memory that may be read-only or a mapped file."""
    return isinstance(owner_of(array), np.ndarray | bytes | bytearray | CacheMemory)


def _evict_when_freed(owner: T, cache: dict[Any, Any], key: Hashable) -> "weakref.ref[T]":
    """Removes `key` from `cache` when `owner` is freed, provided that the result is still alive.

    The callback runs no Python code, because an exception in a weakref callback is discarded, and
    that would swallow a Ctrl-C. The reference that it is called with becomes `pop`'s default.
    """
    return weakref.ref(owner, functools.partial(cache.pop, key))


class Memory:
    """One device's buffers. Arguments named `low` and `high` give a range of an array's bytes,
    counted from its first element."""

    def __init__(self, native: Any, device: Any, properties: DeviceProperties) -> None:
        self._native, self._device, self._properties = native, device, properties
        self._per_array: dict[int, tuple[weakref.ref[Array], dict[Hashable, Any]]] = {}  # by id
        self._recordings: OrderedDict[Hashable, tuple[Any, list[Any]]] = OrderedDict()
        self._reusable: dict[str, tuple[int, BufferView]] = {}  # by purpose, with its size
        self.uploaded_bytes = 0
        self.upload_ns = 0  # spent on new weights: unpacking, wrapping and uploading
        self.max_buffer_bytes = properties.max_buffer_bytes
        # The most of one array that a launch can bind, with room to round it out to whole pages.
        self.max_binding_bytes = min(
            properties.max_operand_bytes,
            properties.max_buffer_bytes - 2 * max(properties.page_bytes, 64),
        )

    def cached_for(self, array: Array, key: Hashable, make: Callable[[], T]) -> T:
        """Caches `make()` until the array is freed. The result must not refer to the array."""
        if id(array) not in self._per_array:
            self._per_array[id(array)] = _evict_when_freed(array, self._per_array, id(array)), {}
        entries = self._per_array[id(array)][1]
        if key not in entries:
            if len(entries) >= _MAX_ENTRIES_PER_ARRAY:
                del entries[next(iter(entries))]
            entries[key] = make()
        return entries[key]

    def find_recording(self, key: Hashable) -> Any:
        return self._recordings.get(key, (None,))[0]

    def cache_recording(
        self, key: Hashable, recording: Any, scratch_bytes: int, owners: Iterable[object]
    ) -> None:
        """Keeps it until one of `owners` is freed, or the scratch buffer is replaced."""
        if scratch_bytes > _MAX_CACHED_SCRATCH_BYTES:
            return
        recordings = self._recordings
        recordings[key] = recording, [_evict_when_freed(owner, recordings, key) for owner in owners]
        if len(recordings) > _MAX_RECORDINGS:
            recordings.popitem(last=False)

    def wrap(self, array: Array, low: int, high: int) -> BufferView | None:
        """A buffer over the array's own pages, with no copy. None if the device refuses."""
        address, page = address_of(array), self._properties.page_bytes
        if not (page and (self._properties.wraps_files or _is_heap_memory(array))):
            return None
        first = (address + low) // page * page
        size = -(-(address + high - first) // page) * page
        self._check_size(size)
        buffer = self._native.wrap(self._device, first, size)
        return None if buffer is None else BufferView(buffer, address - first, address)

    def allocate(self, low: int, high: int, is_staging: bool = False) -> BufferView:
        """A new buffer for the range, in which the array's first element is aligned to 16 bytes."""
        low -= low % 16
        self._check_size(high - low)
        buffer, contents = self._native.allocate(self._device, high - low, is_staging)
        if buffer is None:
            raise MemoryError(f"the GPU has no room for {high - low:,} more bytes")
        return BufferView(buffer, -low, contents - low if contents else None)

    def upload(self, view: BufferView, array: Array, low: int, high: int) -> None:
        source, chunk_bytes = address_of(array), min(_UPLOAD_CHUNK_BYTES, self.max_binding_bytes)
        for first in range(low, high, chunk_bytes):
            size = min(high - first, chunk_bytes)
            if view.host_address is not None:
                ctypes.memmove(view.host_address + first, source + first, size)
            else:
                staging = self._reuse("upload", chunk_bytes, is_staging=True)
                ctypes.memmove(staging.host_address or 0, source + first, size)
                transfer = (staging.buffer, 0), (view.buffer, view.offset + first), size
                no_launches = self._native.Commands()
                self._native.Recording(no_launches, [], transfer, None, False).run(self._device)
            self.uploaded_bytes += size

    def scratch(self, size: int) -> BufferView:
        """Device memory for one run. All programs share one buffer, unless `size` is very large."""
        return self._reuse("scratch", size, is_staging=False)

    def staging(self, size: int) -> BufferView:
        """Like `scratch`, but in memory that the CPU can map."""
        return self._reuse("staging", size, is_staging=True)

    def _reuse(self, purpose: str, size: int, is_staging: bool) -> BufferView:
        if size > _MAX_CACHED_SCRATCH_BYTES:
            return self.allocate(0, size, is_staging)
        if self._reusable.get(purpose, (0,))[0] < size:
            if self._reusable.pop(purpose, None):
                self._recordings.clear()
            # Rounded up to a power of two, since each new buffer makes every program record again.
            size = max(size, min(1 << (size - 1).bit_length(), self.max_buffer_bytes))
            self._reusable[purpose] = size, self.allocate(0, size, is_staging)
        return self._reusable[purpose][1]

    def _check_size(self, size: int) -> None:
        if size > self.max_buffer_bytes:
            raise too_large(size, self.max_buffer_bytes)


def too_large(size: int, limit: int) -> MemoryError:
    return MemoryError(
        f"the call needs a GPU buffer of {size:,} bytes, but this device's limit is {limit:,}; "
        "use a smaller batch or cache"
    )
