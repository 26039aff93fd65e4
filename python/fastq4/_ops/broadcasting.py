"""The implementation of `add` and `multiply`, which never expands a broadcast operand."""

import functools
from typing import Any

import numpy as np

from .._core import _fastq4
from .._core.arrays import FLOAT32, Floats, Shape, unbroadcast
from .._core.primitives import Combine, Operand
from .._core.tracing import tracing
from .call import Call

_MAX_CONVERTED = 1 << 18  # elements converted to float32 at one time, for each thread: 1 MiB


def combine(call: Call, a: Any, b: Any, multiplies: bool, out: Floats | None) -> Floats:
    """Computes `a + b` or `a * b`."""
    left, right = call.reals("a", a), call.reals("b", b)
    shape = left.shape
    if right.shape != shape:
        try:
            shape = _broadcast_shapes(shape, right.shape)
        except ValueError:
            raise call.error(f"a has shape {shape}, but b has {right.shape}") from None
    y: Floats = call.result(shape, out, ("a", "b"))
    _run(call, left, right, multiplies, y)
    return y


def _run(call: Call, a: Operand, b: Operand, multiplies: bool, y: Operand) -> None:
    a, b = unbroadcast(a), unbroadcast(b)
    if a.size + b.size > _MAX_CONVERTED and _should_split(call, a, b, y):
        arrays = np.broadcast_to(a, y.shape), np.broadcast_to(b, y.shape), np.asarray(y)
        axis = next(axis for axis, length in enumerate(y.shape) if length > 1)
        for half in slice(y.shape[axis] // 2), slice(y.shape[axis] // 2, None):
            a_half, b_half, y_half = (array[(0,) * axis + (half,)] for array in arrays)
            _run(call, a_half, b_half, multiplies, y_half)
        return
    axes = _merge_axes(y.shape, a.shape, b.shape)
    call.run(Combine(call.convert(a, FLOAT32), call.convert(b, FLOAT32), y, multiplies, *axes))


def _should_split(call: Call, a: Operand, b: Operand, y: Operand) -> bool:
    """Whether to work in parts, so that no large operand is converted to float32 all at once.

    A program or a GPU needs its operands whole. An update in place must be one step, which Ctrl-C
    cannot leave half done.
    """
    if tracing.tracer is not None or call.settings.backend not in ("cpu", "auto"):
        return False
    converted = sum(
        x.size
        for x in (a, b)
        if not (x.dtype == FLOAT32 and x.flags.c_contiguous and x.flags.aligned)
    )
    if converted <= _MAX_CONVERTED * (call.settings.threads or _fastq4.threads()):
        return False
    return y.size > 0 and not (np.may_share_memory(a, y) or np.may_share_memory(b, y))


_broadcast_shapes = functools.lru_cache(256)(np.broadcast_shapes)


@functools.lru_cache(256)
def _merge_axes(y: Shape, a: Shape, b: Shape) -> tuple[Shape, tuple[bool, ...], tuple[bool, ...]]:
    """Returns a Combine step's `shape`, `a_is_broadcast` and `b_is_broadcast`, with fewest axes."""
    if 0 in y:
        return (0,), (False,), (False,)
    a, b = ((1,) * (len(y) - len(shape)) + shape for shape in (a, b))
    axes: list[tuple[int, bool, bool]] = []
    for length, a_length, b_length in zip(y, a, b, strict=True):
        flags = a_length < length, b_length < length
        if axes and axes[-1][1:] == flags:
            axes[-1] = (axes[-1][0] * length, *flags)
        elif length > 1:
            axes.append((length, *flags))
    shape, a_is_broadcast, b_is_broadcast = zip(*axes or [(1, False, False)], strict=True)
    return shape, a_is_broadcast, b_is_broadcast
