"""Splits a step whose arrays are too large to bind into steps over some of its rows.

It covers the steps whose planners bind their arrays whole. Other planners split their launches.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._core import primitives as steps
from ..._core.arrays import Shape
from ..._core.primitives import Activations, Operand, Step
from .. import Locate
from .plan import bounds, ceil_div, split_range


@dataclasses.dataclass(frozen=True)
class _View:
    """An operand that starts `offset` bytes after `base` does."""

    base: Operand
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def buffer(self) -> object:
        return self.base.buffer  # as a traced value has, and other operands do not


def with_views(locate: Locate) -> Locate:
    """Extends `locate` to the operands that `split_step` makes."""

    def locate_any(operand: Operand) -> tuple[int, int]:
        if not isinstance(operand, _View):
            return locate(operand)
        slot, offset = locate_any(operand.base)
        return slot, offset + operand.offset

    return locate_any


def _rows(operand: Operand, rows: int, first: int, count: int) -> Operand:
    """`count` rows of a contiguous operand that has `rows` of them."""
    if operand is None:
        return None
    cols, item = operand.size // rows, operand.dtype.itemsize
    return _View(operand, first * cols * item, (count, cols), (cols * item, item), operand.dtype)


def _even_parts(rows: int, row_bytes: int, limit: int) -> list[tuple[int, int]]:
    """No part is much shorter than the others, so all of them take the same kernel."""
    parts = ceil_div(rows, max(limit // max(row_bytes, 1), 1))
    ends = [rows * part // parts for part in range(parts + 1)]
    return [(first, end - first) for first, end in itertools.pairwise(ends)]


def _split_experts(step: steps.ExpertMatvec, limit: int) -> Iterator[Step]:
    per_token = step.ids.shape[-1]
    tokens = step.slots // per_token
    token_bytes = 4 * max(per_token * step.w.rows, per_token // step.slots_per_vector * step.w.cols)
    for part in _even_parts(tokens, token_bytes, limit):
        ids, y, *x = (_rows(operand, tokens, *part) for operand in (step.ids, step.y, *step.x))
        yield step._replace(ids=ids, slots=ids.size, x=Activations(*x), y=y)


def _split_attention(step: steps.Attention, limit: int) -> Iterator[Step]:
    row_bytes = 4 * step.heads * (step.dim + 2)
    for first, count in _even_parts(step.queries, row_bytes, limit):
        q, y = (_rows(operand, step.queries, first, count) for operand in (step.q, step.y))
        later = step.queries - first - count  # the keys that only later queries see
        yield step._replace(q=q, y=y, queries=count, keys=step.keys - later)


def _split_copy(step: steps.Copy, limit: int) -> Iterator[Step]:
    """Halves the first axis that is longer than 1, until the source and the result both fit."""
    item = step.x.dtype.itemsize
    x = _View(step.x, 0, step.shape, tuple(n * item for n in step.strides), step.x.dtype)
    low, high = bounds(x)
    if step.position is not None or max(high - low, 4 * x.size) <= limit:
        yield step
        return
    axis, length = next((axis, n) for axis, n in enumerate(step.shape) if n > 1)
    for first, count in split_range(length, ceil_div(length, 2)):
        shape = *step.shape[:axis], count, *step.shape[axis + 1 :]
        half = dataclasses.replace(x, offset=first * x.strides[axis], shape=shape)
        y = _rows(step.y, length, first, count)
        yield from _split_copy(step._replace(x=half, shape=shape, y=y), limit)


_SPLITTERS: dict[type, Callable[[Any, int], Iterator[Step]]] = {
    steps.ExpertMatvec: _split_experts,
    steps.Attention: _split_attention,
    steps.Copy: _split_copy,
}


def split_step(step: Step, limit: int) -> list[Step]:
    """The step itself, unless it needs a binding of more than `limit` bytes."""
    split = _SPLITTERS.get(type(step))
    parts = list(split(step, limit)) if split and step.y.size else []  # type: ignore[attr-defined]
    return parts if len(parts) > 1 else [step]
