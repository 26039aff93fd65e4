"""One call of an operation: it reads the arguments, makes the results and runs the steps.

Operations are written once against this class. While a function is being compiled, they get the
subclass in _trace.py instead, which records the steps.
"""

from typing import Any

import numpy as np

from .._backends.dispatch import run_step
from .._core.arrays import (
    FLOAT32,
    INT64,
    Array,
    Shape,
    as_array,
    check_integers,
    check_out,
    check_real,
    clean,
)
from .._core.primitives import Operand, Step
from .._core.settings import for_call, state


class Call:
    __slots__ = ("backend", "function", "inputs", "settings")

    def __init__(self, function: str, backend: str | None) -> None:
        self.function, self.backend = function, backend
        self.settings = for_call(function, backend)
        self.inputs: list[tuple[str, Array]] = []

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.function}: {message}")

    def array(self, name: str, value: Any) -> Operand:
        """The argument as it is, with any type and strides."""
        array = as_array(self.function, name, value)
        self.inputs.append((name, array))
        return array

    def convert(self, array: Operand, dtype: np.dtype[Any]) -> Operand:
        """Contiguous and of `dtype`."""
        return clean(array, dtype)

    def broadcast(self, array: Operand, shape: Shape) -> Operand:
        return self.convert(np.broadcast_to(array, shape), FLOAT32)

    def reals(self, name: str, value: Any) -> Operand:
        array = self.array(name, value)
        if array.dtype is not FLOAT32:
            check_real(self.function, name, value, array.dtype)
        return array

    def floats(self, name: str, value: Any) -> Operand:
        return self.convert(self.reals(name, value), FLOAT32)

    def integers(self, name: str, value: Any) -> Operand:
        array = self.array(name, value)
        check_integers(self.function, name, value, array)
        return self.convert(array, INT64)

    def new(self, shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Operand:
        return np.empty(shape, dtype)

    def result(self, shape: Shape, out: Any, may_be: tuple[str, ...] = ()) -> Operand:
        """Ask for it after reading every argument, so that an overlap with any is seen."""
        if out is None:
            return self.new(shape)
        check_out(self.function, out, shape, self.inputs, may_be)
        return out

    def run(self, step: Step) -> None:
        run_step(self.function, self.settings, step)


def begin(function: str, backend: str | None) -> Call:
    trace = state.trace
    return Call(function, backend) if trace is None else trace.begin(function, backend)
