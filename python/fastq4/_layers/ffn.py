"""`multi_layer_ffn`: a stack of gated feed-forward layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from .._compiler.compile import Compiled
from .._core.arrays import Floats
from .._core.checks import choice, number
from .._core.primitives import ACTIVATIONS
from .._ops.call import begin
from .._ops.elementwise import add, geglu
from .._ops.products import ROUNDINGS, q4_matvec
from .composite import (
    as_operand,
    check_shape,
    matrix_shape,
    optional_norm,
    run_into,
)


@Compiled
def _ffn_stack(
    layers: list[tuple[Any, ...]],
    x: Floats,
    activation: str,
    residual: bool,
    eps: float,
    precision: str,
) -> Floats:
    call = begin("multi_layer_ffn", None)
    for index, (gate, up, down, norm) in enumerate(layers):
        name, width = f"layers[{index}]'s", x.shape[-1]
        inner = matrix_shape(call, f"{name} gate", gate)[0]
        out_width = width if residual else matrix_shape(call, f"{name} down", down)[0]
        check_shape(call, f"{name} gate", gate, (inner, width), "(intermediate, hidden)")
        check_shape(call, f"{name} up", up, (inner, width), "(intermediate, hidden)")
        check_shape(call, f"{name} down", down, (out_width, inner), "(hidden, intermediate)")
        if norm is not None:
            check_shape(call, f"{name} norm weight", norm, (width,), "(hidden,)")

        h = optional_norm(x, norm, eps)
        gates, ups = q4_matvec(gate, h, precision=precision), q4_matvec(up, h, precision=precision)
        h = q4_matvec(down, geglu(gates, ups, activation), precision=precision)
        x = add(x, h) if residual else h
    return x


def multi_layer_ffn(
    layers: Sequence[Sequence[Any]],
    x: ArrayLike,
    *,
    activation: str = "silu",
    residual: bool = False,
    eps: float = 1e-6,
    precision: str = "fast",
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Runs `x`, of shape `(..., hidden)`, through gated feed-forward layers in one native call.

    Each layer is `(gate, up, down)` or `(gate, up, down, norm_weight)`, where `gate` and `up` are
    `(intermediate, hidden)`, `down` is `(hidden, intermediate)` and `norm_weight` is `(hidden,)`:

        h = rms_norm(x, norm_weight)  # only if there is a norm_weight
        h = down @ geglu(gate @ h, up @ h, activation)
        x = x + h if residual else h
    """
    call = begin("multi_layer_ffn", backend)
    choice(call.function, "activation", activation, ACTIVATIONS)
    choice(call.function, "precision", precision, ROUNDINGS)
    floats = call.floats("x", x)
    if floats.ndim == 0:
        raise call.error("x is a scalar, but must be (..., hidden)")
    if not hasattr(layers, "__iter__"):
        raise TypeError(f"{call.function}: layers must be a sequence, not {type(layers).__name__}")
    stack = []
    for index, layer in enumerate(layers):
        if not isinstance(layer, tuple | list) or len(layer) not in (3, 4):
            error = ValueError if isinstance(layer, tuple | list) else TypeError
            raise error(
                f"{call.function}: layers[{index}] must be (gate, up, down) "
                "or (gate, up, down, norm_weight)"
            )
        parts = [None if p is None else as_operand(call, f"layers[{index}]", p) for p in layer]
        stack.append((*parts, None)[:4])
    eps = number(call.function, "eps", eps, least=0)
    shape = floats.shape
    if stack and out is not None:
        shape = (*shape[:-1], matrix_shape(call, "the last down", stack[-1][2])[0])
    arguments = (stack, floats, activation, bool(residual), eps, precision)
    return run_into(_ffn_stack, call, arguments, out, shape)
