"""Turns one step into a program, for back ends that run only programs."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape
from .._core.primitives import Step


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """The layout of an array, and the slot in which each run will find it."""

    slot: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def locate(operand: Placeholder) -> tuple[int, int]:
    return operand.slot, 0


def separate_arrays(step: Step) -> tuple[Step, list[Array]]:
    """Returns the step with a placeholder for each array, and the arrays in slot order.

    The new step is hashable, and equal for all calls that differ only in their arrays' contents.
    """
    arrays: dict[int, Array] = {}
    return _with_placeholders(step, arrays), list(arrays.values())


def _with_placeholders(field: Any, arrays: dict[int, Array]) -> Any:
    if isinstance(field, tuple):
        make = getattr(type(field), "_make", tuple)
        return make([_with_placeholders(item, arrays) for item in field])
    if not isinstance(field, np.ndarray):
        return field
    arrays[id(field)] = field
    return Placeholder(1 + list(arrays).index(id(field)), field.shape, field.strides, field.dtype)
