"""Element-wise and row-wise operations: activations, norms, rotary embedding, add and multiply."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core import _fastq4
from .._core.arrays import FLOAT32, Floats
from .._core.checks import choice, number
from .._core.primitives import ACTIVATIONS, F32, Copy, Geglu, Operand, RmsNorm, Rope, Scale
from .._core.tracing import tracing
from .broadcasting import combine
from .call import Call, begin

ROPE_STYLES = {"half": False, "interleaved": True}


def geglu(
    gate: ArrayLike,
    up: ArrayLike,
    activation: str,
    *,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Computes `activation(gate) * up`, for `"silu"`, `"gelu_tanh"` or `"relu2"`.

    `"clamped_swiglu"` is gpt-oss's `g * sigmoid(1.702 * g) * (clip(up, -7, 7) + 1)`, where `g` is
    `minimum(gate, 7)`. `gate`, `up` and the result have the same shape, with any number of axes.
    """
    call = begin("geglu", backend)
    code = choice(call.function, "activation", activation, ACTIVATIONS)
    gates, ups = call.floats("gate", gate), call.floats("up", up)
    if gates.shape != ups.shape:
        raise call.error(f"gate has shape {gates.shape}, but up has {ups.shape}")
    y: Floats = call.result(gates.shape, out, ("gate", "up"))
    call.run(Geglu(gates, ups, y, gates.size, code))
    return y


def add(
    a: ArrayLike, b: ArrayLike, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `a + b` in float32. The shapes broadcast as in NumPy."""
    return combine(begin("add", backend), a, b, False, out)


def multiply(
    a: ArrayLike, b: ArrayLike, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `a * b` in float32. The shapes broadcast as in NumPy."""
    return combine(begin("multiply", backend), a, b, True, out)


def scale(
    x: ArrayLike, factor: float, *, out: Floats | None = None, backend: str | None = None
) -> Floats:
    """Computes `x * factor` for one finite number. The result has the shape of `x`."""
    if is_run_time_value(factor):
        return multiply(x, factor, out=out, backend=backend)
    call = begin("scale", backend)
    floats = call.floats("x", x)
    factor = number(call.function, "factor", factor)
    y: Floats = call.result(floats.shape, out, ("x",))
    call.run(Scale(floats, factor, y, floats.size))
    return y


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Computes `x / sqrt(mean(x**2) + eps) * weight` along the last axis.

    `x` and the result are `(..., cols)`, and `weight` is `(cols,)`.
    """
    call = begin("rms_norm", backend)
    floats = call.floats("x", x)
    if floats.ndim == 0:
        raise call.error("x is a scalar, but must be (..., cols)")
    cols = floats.shape[-1]
    weights = read_vector(call, "weight", weight, cols, f"x has {cols} columns")
    eps = number(call.function, "eps", eps, least=0)
    y: Floats = call.result(floats.shape, out, ("x",))
    call.run(RmsNorm(floats, weights, y, math.prod(floats.shape[:-1]), cols, eps))
    return y


def rope(
    x: ArrayLike,
    position: ArrayLike = 0,
    *,
    base: float = 10000.0,
    style: str = "half",
    freq_factors: ArrayLike | None = None,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Applies the rotary position embedding to `x`, of shape `(seq, heads, dim)` or `(seq, dim)`.

    Pair `i` is rotated by the angle `position * base ** (-2 * i / dim) / freq_factors[i]`. It is
    elements `(i, i + dim / 2)` for `style="half"`, and `(2 * i, 2 * i + 1)` for `"interleaved"`.

    `position` is one integer, for the first row, or `(seq,)` integers. `freq_factors` is
    `(dim / 2,)`.
    """
    call = begin("rope", backend)
    floats = call.floats("x", x)
    seq, heads, dim = split_heads(call, "x", floats.shape)
    if dim % 2 or dim > _fastq4.MAX_ROPE_DIM:
        raise call.error(f"dim must be even and at most {_fastq4.MAX_ROPE_DIM}, but x has {dim}")
    positions = call.integers("position", position)
    if positions.shape not in ((), (seq,)):
        raise call.error(f"position has shape {positions.shape}, but x has {seq} rows")
    factors = read_vector(call, "freq_factors", freq_factors, dim // 2, f"x has {dim // 2} pairs")
    if factors is not None:
        call.check(_check_freq_factors, factors)
    base = number(call.function, "base", base, least=1)
    interleaved = choice(call.function, "style", style, ROPE_STYLES)
    y: Floats = call.result(floats.shape, out, ("x",))
    per_row = positions.ndim == 1
    call.run(Rope(floats, positions, per_row, factors, y, seq, heads, dim, base, interleaved))
    return y


def _check_freq_factors(factors: Floats) -> None:
    if not (least := factors.min(initial=1)) > 0:
        raise ValueError(f"rope: freq_factors must be positive, but holds {least}")


def is_run_time_value(value: object) -> bool:
    """Whether a scalar may change from one call of the function being traced to the next."""
    is_array = getattr(value, "shape", None) == () and not isinstance(value, np.generic)
    return is_array and tracing.tracer is not None


def read_vector(call: Call, name: str, value: Any, length: int, reason: str) -> Operand:
    if value is None:
        return None
    vector = call.floats(name, value)
    if vector.shape != (length,):
        raise call.error(f"{name} has shape {vector.shape}, but {reason}")
    return vector


def split_heads(call: Call, name: str, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns `(seq, heads, dim)`. A 2-D shape has one head."""
    if len(shape) not in (2, 3):
        raise call.error(f"{name} must be (seq, heads, dim) or (seq, dim), but has shape {shape}")
    return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]


def copy_into(call: Call, source: Operand, target: Operand) -> Floats:
    """Copies float32 of any strides into a contiguous array of the same size."""
    shape: list[int] = []
    strides: list[int] = []
    for length, stride in zip(source.shape, source.strides, strict=True):
        stride //= FLOAT32.itemsize
        if shape and strides[-1] == length * stride:  # merge it with the previous axis
            shape[-1], strides[-1] = shape[-1] * length, stride
        elif length != 1:
            shape.append(length)
            strides.append(stride)
    if len(shape) > _fastq4.MAX_AXES:
        raise call.error(f"cannot gather {len(shape)} strided axes; the most is {_fastq4.MAX_AXES}")
    call.run(Copy(source, F32, tuple(shape), tuple(strides), target, F32))
    result: Floats = target
    return result
