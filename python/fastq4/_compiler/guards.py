"""Guards: checks that what a function captured is still what it was when it was traced.

An array that the function hands to an operation needs no guard, since each call reads it again.
Anything else was used by Python or NumPy during the trace, so a change needs a new trace.
"""

import functools
import math
import mmap
import operator
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._core.arrays import as_array, owner_of, unbroadcast
from .._core.dlpack import can_move
from .captures import Captures, Read, Variable
from .reads import ELEMENT
from .trace import Trace
from .traced import Traced

_TO_PYTHON_NUMBERS = {"bool", "float", "int", "item", "tolist"}
# The ways in which code gets a number or an index out of a matrix.
_REDUCTIONS = {ELEMENT, "flat", "item", "ravel", "flatten", "tolist", "linalg", "dot", "einsum"}
_REDUCTIONS |= {"max", "min", "amax", "amin", "nanmax", "nanmin", "ptp", "percentile", "quantile"}
_REDUCTIONS |= {"sum", "prod", "mean", "nanmean", "average", "median", "std", "var", "trace"}
_REDUCTIONS |= {"all", "any", "argmax", "argmin", "argsort", "count_nonzero", "nonzero", "where"}
_SMALL_ELEMENTS = 16384  # a checksum of this many takes a few microseconds
_SAMPLES = 64
_MANY_ARRAYS = 32


class Guards:
    """If the function changes a value and also uses it, the guard is on the earlier value, so the
    next call is a new trace. A counter or a log, which it only adds to, gets no guard."""

    def __init__(self, before: Captures, after: Captures, trace: Trace) -> None:
        self._variables = list(_variables_to_guard(before, after))
        self._containers = list(_containers_to_guard(before, after))
        self._checksums = [Variable(read, read()) for read in _checksums_for(after, trace)]

    def hold(self) -> bool:
        for read, value in self._variables:
            if read() is not value and not _is_same(read(), value):
                return False
        for read, items in self._containers:
            if not _have_same_items(read(), items):
                return False
        return not self._checksums or all(read() == value for read, value in self._checksums)


def _variables_to_guard(before: Captures, after: Captures) -> Iterator[Variable]:
    for (owner, name), now in after.variables.items():
        earlier = before.variables.get((owner, name), now)
        # A traced value that is kept needs a second trace, which refuses it if it is used.
        is_used = name in after.used or type(now.value) is Traced
        if (is_used or _is_same(earlier.value, now.value)) and not _is_scratch([earlier.value]):
            yield earlier


def _containers_to_guard(before: Captures, after: Captures) -> Iterator[Variable]:
    used = {id(now.value) for (_, name), now in after.variables.items() if name in after.used}
    for key, now in after.containers.items():
        earlier = before.containers.get(key, now)
        is_unchanged = _have_same_items(earlier.value, now.value)
        if (key in used or is_unchanged) and not _is_scratch(earlier.value):
            yield earlier


def _is_scratch(values: Iterable[object]) -> bool:
    """Whether an earlier trace left these. This trace would have failed if it had used them."""
    return any(type(value) is Traced for value in values)


def _checksums_for(captures: Captures, trace: Trace) -> Iterator[Read]:
    """Covers the captured arrays that NumPy may have read in the trace, which we cannot observe."""
    readable = list(filter(_is_readable, captures.arrays.values()))
    captured = set(map(_memory_of, (*readable, *captures.constants)))
    read_each_call = set(map(_memory_of, trace.captured_arrays))
    # A value that NumPy computed during the trace may depend on any captured array.
    made = [a for a in trace.captured_arrays if _memory_of(a) not in captured]
    made = [a for a in made if not isinstance(owner_of(a), mmap.mmap)]
    names = captures.names
    makes_values = bool(made) or trace.has_array_settings or bool(names & _TO_PYTHON_NUMBERS)
    # A scale such as `1 / np.sqrt(dim)`, or `np.arange(n)`, is no reason to read all the weights.
    may_use_weights = bool(names & _REDUCTIONS) or any(map(_is_like_weights, made))

    arrays = list(filter(_can_change, readable))
    operands = [array for array in arrays if _memory_of(array) in read_each_call]
    others = [array for array in arrays if _memory_of(array) not in read_each_call]
    # A view of a PyTorch tensor, such as `.detach()`, stays behind if the tensor gets new memory.
    passed_itself = set(map(id, trace.captured_arrays))
    yield from (t.data_ptr for t in operands if can_move(t) and id(t) not in passed_itself)
    if makes_values:
        yield from (_checksum_of(a, is_whole=may_use_weights or a.ndim < 2) for a in operands)
    elif len(others) > _MANY_ARRAYS:  # the rest of a data set or a checkpoint
        named = {id(variable.value) for variable in captures.variables.values()}
        others = [array for array in others if id(array) in named]
    # If the function made no values, these can only have decided a branch or an index.
    yield from (_checksum_of(array, is_whole=makes_values) for array in others)


def _checksum_of(array: Any, is_whole: bool) -> Read:
    is_sampled = not is_whole and math.prod(array.shape) > _SMALL_ELEMENTS
    return functools.partial(_checksum, array, is_sampled)


def _is_like_weights(value: Any) -> bool:
    return len(value.shape) > 0 and "int64" not in str(value.dtype)


def _memory_of(value: Any) -> object:
    """The same for an array and all views of it."""
    owner: Any = owner_of(value)
    return ("address", owner.untyped_storage().data_ptr()) if can_move(owner) else id(owner)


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


def _checksum(value: Any, is_sampled: bool) -> tuple[object, ...]:
    array = as_array("compile", "a captured array", value)
    if is_sampled:  # an odd step does not stay in one column
        elements = array.flat[:: array.size // _SAMPLES | 1]
    else:
        elements = unbroadcast(array).ravel("K")
    return array.shape, zlib.crc32(elements.view(np.uint8).data)


def _is_same(a: object, b: object) -> bool:
    """Equal numbers count as the same. Their reprs are compared, since -0.0 equals 0.0."""
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def _have_same_items(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_is_same, a, b)))
