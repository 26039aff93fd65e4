"""Guards: checks that what a function captured is still what it was when it was traced.

An array that the function hands to an operation needs no guard, since each call reads it again.
Anything else was used by Python or NumPy during the trace, so a change needs a new trace.
"""

import functools
import operator
import zlib
from typing import Any

import numpy as np

from .._core.arrays import as_array, owner_of
from .._core.dlpack import can_move
from .captures import Captures, Variable
from .trace import Trace
from .traced import Traced

_TO_PYTHON_NUMBERS = {"bool", "float", "int", "item", "tolist"}
_SMALL_ELEMENTS = 16384  # a checksum of this many takes a few microseconds


class Guards:
    def __init__(self, before: Captures, after: Captures, trace: Trace) -> None:
        self._variables = []
        for (owner, name), now in after.variables.items():
            earlier = before.variables.get((owner, name), now)
            # If the function changes a variable and also uses it, every call is a new trace. A
            # counter, which only its own `+=` reads, cannot affect the result and gets no guard.
            is_counter = after.read_counts[name] <= 1 and not isinstance(now.value, Traced)
            if _is_same(earlier.value, now.value) or not is_counter:
                self._variables.append(earlier)
        # A container that the function itself changes, such as a log, gets no guard.
        self._containers = [
            now
            for key, now in after.containers.items()
            if _have_same_items(before.containers.get(key, now).value, now.value)
        ]
        checksums = (functools.partial(_checksum, a) for a in _arrays_to_guard(after, trace))
        self._checksums = [Variable(read, read()) for read in checksums]

    def hold(self) -> bool:
        for read, value in self._variables:
            if read() is not value and not _is_same(read(), value):
                return False
        for read, items in self._containers:
            if not _have_same_items(read(), items):
                return False
        return not self._checksums or all(read() == value for read, value in self._checksums)


def _arrays_to_guard(captures: Captures, trace: Trace) -> list[Any]:
    """The captured arrays that NumPy may have read during the trace, which we cannot observe."""
    readable = list(filter(_is_readable, captures.arrays.values()))
    arrays = list(filter(_can_change, readable))
    captured = set(map(_memory_of, (*readable, *captures.constants)))
    read_each_call = set(map(_memory_of, trace.captured_arrays))
    # A value that NumPy computed during the trace may depend on any captured array.
    has_derived_values = (
        trace.has_array_settings
        or not read_each_call <= captured
        or not _TO_PYTHON_NUMBERS.isdisjoint(captures.names)
    )
    if has_derived_values:
        return arrays
    # Otherwise an array can only have decided a branch or an index. A large one that no operation
    # reads is nearly always unrelated data in the same container, and too slow to check.
    return [
        array
        for array in arrays
        if _memory_of(array) not in read_each_call and np.prod(array.shape) <= _SMALL_ELEMENTS
    ]


def _memory_of(value: Any) -> object:
    """The same for an array and all views of it."""
    if can_move(value):
        return "address", value.untyped_storage().data_ptr()
    return id(owner_of(value))


def _is_readable(value: Any) -> bool:
    try:
        return not as_array("compile", "a captured array", value).dtype.hasobject
    except (TypeError, ValueError):  # such as a tensor on a GPU
        return False


def _can_change(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.flags.writeable:
        return True
    owner = owner_of(value)
    return isinstance(owner, np.ndarray) and owner.flags.writeable


def _checksum(value: Any) -> tuple[object, ...]:
    array = as_array("compile", "a captured array", value)
    return array.shape, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _is_same(a: object, b: object) -> bool:
    """Equal numbers count as the same. Their reprs are compared, since -0.0 equals 0.0."""
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def _have_same_items(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_is_same, a, b)))
