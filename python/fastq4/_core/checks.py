"""Checks scalar arguments, and raises errors that name the function and the argument."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .tracing import tracing

T = TypeVar("T")

INT64_MAX = 2**63 - 1
FLOAT32_MAX = 3.4028234663852886e38


def _check_constant(function: str, name: str, value: object) -> None:
    if getattr(value, "_is_traced", False):
        raise TypeError(
            f"{function}: {name} cannot be traced as a run-time input; "
            "let the compiled function capture it instead of taking it as an argument"
        )
    if tracing.tracer is not None:
        tracing.tracer.note_setting(value)


def is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.shape == () and value.dtype.kind in "iu"
    return hasattr(value, "__index__") and not isinstance(value, bool)


def integer(function: str, name: str, value: Any, least: int, most: int = INT64_MAX) -> int:
    _check_constant(function, name, value)
    if not is_integer(value):
        raise TypeError(f"{function}: {name} must be an integer, not {type(value).__name__}")
    whole = operator.index(value)
    if not least <= whole <= most:
        bounds = f"at least {least}" if whole < least else f"at most {most}"
        raise ValueError(f"{function}: {name} must be {bounds}, not {whole}")
    return whole


def number(function: str, name: str, value: Any, least: float = -math.inf) -> float:
    """Returns `value` as a float. It must be real, at least `least`, and finite in float32."""
    if type(value) is not float:
        _check_constant(function, name, value)
        if not isinstance(value, numbers.Real) and (
            getattr(value, "shape", None) != () or "complex" in str(value.dtype)
        ):
            raise TypeError(f"{function}: {name} must be a number, not {type(value).__name__}")
    try:
        real = float(value)
    except OverflowError:
        real = math.inf
    if not (abs(real) <= FLOAT32_MAX and real >= least):
        wanted = "finite" if least == -math.inf else f"finite and at least {least:g}"
        raise ValueError(f"{function}: {name} must be {wanted} in float32, not {real:g}")
    return real


def choice(function: str, name: str, value: object, choices: Mapping[str, T]) -> T:
    if isinstance(value, str) and value in choices:
        return choices[value]
    error = ValueError if isinstance(value, str) else TypeError
    listed = ", ".join(map(repr, choices))
    raise error(f"{function}: {name} must be one of {listed}, not {value!r}")
