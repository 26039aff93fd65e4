"""The one representation of a KV cache, shared by the operations, the tracer and the GPUs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Array, Shape
from .._core.primitives import Operand


class KVState(NamedTuple):
    """The keys and values of one sequence, and how many of their rows are in use.

    It is immutable. An append writes unused rows and then makes a new state, so a call that fails
    leaves the old state valid.

    The rows in use number `start + length`. While tracing, the arrays are traced values, `start`
    is the number of rows in use when the compiled function is called, and `length` counts the rows
    appended since. Otherwise `start` is None.

    `position` is the next row's position in the sequence. It equals the number of rows in use,
    unless a sliding window has dropped the oldest.
    """

    keys: Operand  # (capacity, kv_heads, head_dim) floats, or int8 as in q8_heads.py
    values: Operand
    length: int
    start: Operand = None
    position: Operand = 0

    @staticmethod
    def empty(shape: Shape, dtype: np.dtype[Any]) -> KVState:
        keys, values = (np.asarray(CacheMemory(shape, dtype)) for _ in range(2))
        return KVState(keys, values, 0)

    def advanced(self, rows: int) -> KVState:
        """With `rows` more rows in use, or fewer if it is negative."""
        return KVState(self.keys, self.values, self.length + rows, self.start, self.position + rows)

    def without_oldest(self, rows: int) -> KVState:
        """A copy, in new arrays, of the rows in use except the first `rows`."""
        state, length = KVState.empty(self.keys.shape, self.keys.dtype), self.length - rows
        state.keys[:length] = self.keys[rows : self.length]
        state.values[:length] = self.values[rows : self.length]
        return state._replace(length=length, position=self.position)

    def prepare_append(self, function: str, rows: int) -> None:
        """Checks that `rows` more fit. Call it before any back end writes them."""
        capacity = len(self.keys)
        if self.length + rows > capacity:
            raise ValueError(
                f"{function}: the cache is full: it holds {self.length} of its capacity of "
                f"{capacity} positions, and {rows} more do not fit"
            )
        for array in (self.keys, self.values):
            copies = array.base.device_copies
            for copy in list(copies.values()) if copies else ():
                copy.valid_bytes = min(copy.valid_bytes, self.length * array.strides[0])


@dataclass
class DeviceCopy:
    """A cache's keys or values in the memory of a GPU that cannot read the CPU's.

    The CPU's rows are always up to date, because a GPU sends back what it appends. Only the first
    `valid_bytes` of the copy are: it lacks the rows that another back end has written.
    """

    view: Any  # the GPU layer's BufferView
    valid_bytes: int = 0


class CacheMemory:
    """The `base` of a cache's keys or values. Their device copies are freed along with it."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._array = np.zeros(shape, dtype)
        self.__array_interface__ = self._array.__array_interface__
        self.device_copies: dict[object, DeviceCopy] = {}


def find_copy(array: Array | None, device: object) -> DeviceCopy | None:
    """The device's copy of `array`, if that is all of a cache's keys or values and has one."""
    memory = getattr(array, "base", None)
    return memory.device_copies.get(device) if isinstance(memory, CacheMemory) else None


def add_copy(array: Array, device: object, view: Any) -> None:
    memory: Any = array.base
    memory.device_copies[device] = DeviceCopy(view)
