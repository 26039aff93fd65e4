"""Call: what an operation uses to read its arguments, allocate its result and run its steps.

Each operation is written once, against this class. While a function is being traced, the
operation gets the compiler's subclass instead, which records the steps.
"""

from collections.abc import Callable
from typing import Any, NoReturn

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
from .._core.results import new_result
from .._core.settings import for_call
from .._core.tracing import tracing

Fail = Callable[[str], NoReturn]  # raises an error, given the name of the function


class Call:
    """One call of an operation. `function` is the name that its error messages begin with."""

    __slots__ = ("backend", "function", "inputs", "settings")

    def __init__(self, function: str, backend: str | None) -> None:
        self.function, self.backend = function, backend
        self.settings = for_call(function, backend)
        self.inputs: list[tuple[str, Array]] = []  # `out` must not overlap these

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.function}: {message}")

    def array(self, name: str, value: Any) -> Operand:
        """Reads an argument as an array, keeping its type and strides."""
        array = as_array(self.function, name, value)
        self.inputs.append((name, array))
        return array

    def reals(self, name: str, value: Any) -> Operand:
        """Like `array`, for an argument that must hold real numbers."""
        array = self.array(name, value)
        if array.dtype is not FLOAT32:
            check_real(self.function, name, value, array.dtype)
        return array

    def floats(self, name: str, value: Any) -> Operand:
        """Reads an argument as contiguous float32."""
        return self.convert(self.reals(name, value), FLOAT32)

    def integers(self, name: str, value: Any) -> Operand:
        """Reads an argument as contiguous int64."""
        array = self.array(name, value)
        check_integers(self.function, name, value, array)
        return self.convert(array, INT64)

    def cache(self, cache: Any) -> Any:
        """The KVCache to work on. While tracing, that is a stand-in with a traced state."""
        if cache._state.start is not None:
            raise TypeError(f"{self.function}: the cache is a stand-in from a finished trace")
        return cache

    def convert(self, array: Operand, dtype: np.dtype[Any]) -> Operand:
        """Makes `array` contiguous and of `dtype`, copying only if it must."""
        return clean(array, dtype)

    def check(self, check: Callable[[Any], None], array: Operand) -> None:
        """Calls `check` on the array's contents. A compiled function does so on each call."""
        check(array)

    def run_flagged(self, make_step: Callable[[Operand], Step], fail: Fail) -> None:
        """Runs a step that reports a fault by setting an int32 flag. If it does, calls `fail`."""
        flag = np.zeros(1, np.int32)
        self.run(make_step(flag))
        if flag[0]:
            fail(self.function)

    def new(self, shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Operand:
        """Allocates an array for a step to write."""
        return new_result(shape, dtype)

    def result(self, shape: Shape, out: Any, may_be: tuple[str, ...] = ()) -> Operand:
        """Returns `out` after checking it, or a new array if it is None.

        Read every argument first, so that an overlap with any of them is caught. `out` may be
        exactly one of the arguments named in `may_be`.
        """
        if out is None:
            return self.new(shape)
        check_out(self.function, out, shape, self.inputs, may_be)
        return out

    def run(self, step: Step) -> None:
        run_step(self.function, self.settings, step)


def begin(function: str, backend: str | None) -> Call:
    """Starts a call of an operation, direct or traced."""
    tracer = tracing.tracer
    return Call(function, backend) if tracer is None else tracer.begin(function, backend)
