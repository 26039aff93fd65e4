"""`Experts` and `moe_ffn`: a mixture-of-experts feed-forward network, with its routing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from .._compiler.compile import Compiled
from .._core.arrays import Array, Floats, Shape
from .._core.checks import choice, integer
from .._core.help_text import hide_annotations
from .._core.primitives import ACTIVATIONS
from .._ops.call import Call, begin
from .._ops.elementwise import add, geglu
from .._ops.products import ROUNDINGS, q4_matvec
from .._ops.quantize import dequantize
from .._ops.rows import softmax, top_k, weighted_sum
from .._ops.weights import Weight, read_experts
from .._tensor.qtensor import QTensor
from .._tensor.stacks import stack
from .composite import as_operand, matrix_shape, run_into


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts:
    """The weights and settings of a mixture of experts. `moe_ffn` shows where each is used.

    The weights are QTensors or float arrays, and the optional biases are float arrays:

        router                (experts, hidden)
        gate, up              (experts, intermediate, hidden)
        down                  (experts, hidden, intermediate)
        router_bias           (experts,)
        gate_bias, up_bias    (experts, intermediate)
        down_bias             (experts, hidden)

    A list with a QTensor for each expert, as many checkpoints have, is copied into a stack.
    Each vector uses `top_k` experts. `normalize` makes their weights add up to 1. `activation`
    means what it does in `geglu`.
    """

    router: Weight
    gate: Weight
    up: Weight
    down: Weight
    top_k: int
    normalize: bool = True
    activation: str = "silu"
    router_bias: ArrayLike | None = None
    gate_bias: ArrayLike | None = None
    up_bias: ArrayLike | None = None
    down_bias: ArrayLike | None = None

    def __post_init__(self) -> None:
        call, fields = begin("Experts", None), vars(self)
        choice("Experts", "activation", self.activation, ACTIVATIONS)
        fields["normalize"] = bool(self.normalize)
        for name in ("gate", "up", "down"):
            fields[name] = _as_stack(call, name, fields[name])
        fields["router"], fields["gate"] = (
            as_operand(call, name, fields[name]) for name in ("router", "gate")
        )
        count, hidden = matrix_shape(call, "router", self.router)
        fields["top_k"] = integer("Experts", "top_k", self.top_k, 1)
        if self.top_k > count:
            raise call.error(f"top_k is {self.top_k}, but the router has only {count} experts")
        if len(shape := tuple(fields["gate"].shape)) != 3:
            raise call.error(f"gate must be a 3-D stack, but has shape {shape}")
        inner = shape[1]
        self._check(call, "gate up", (count, inner, hidden), "(experts, intermediate, hidden)")
        self._check(call, "down", (count, hidden, inner), "(experts, hidden, intermediate)")
        self._check(call, "router_bias", (count,), "(experts,)")
        self._check(call, "gate_bias up_bias", (count, inner), "(experts, intermediate)")
        self._check(call, "down_bias", (count, hidden), "(experts, hidden)")

    def _check(self, call: Call, names: str, wanted: Shape, meaning: str) -> None:
        fields = vars(self)
        for name in names.split():
            if name.endswith("_bias"):
                if fields[name] is None:
                    continue
                if call.reals(name, fields[name]).dtype.kind in "biu":  # it is read as weights are
                    fields[name] = call.floats(name, fields[name])
            fields[name] = as_operand(call, name, fields[name])
            if (shape := tuple(fields[name].shape)) != wanted:
                raise call.error(f"{name} has shape {shape}, but must be {meaning} = {wanted}")
            if len(wanted) == 3:
                read_experts(call, fields[name], name)  # checks the type


hide_annotations(Experts.__init__)


class Route(NamedTuple):
    chosen: Array  # (..., k), best first
    weights: Floats  # (..., k)
    scores: Floats  # (..., experts), before the softmax


def route(experts: Experts, x: Floats) -> Route:
    """The router never rounds `x`, since a small error in its scores can choose another expert."""
    scores = q4_matvec(experts.router, x, precision="float32")
    if experts.router_bias is not None:
        scores = add(scores, experts.router_bias)
    if experts.normalize:
        best, chosen = top_k(scores, experts.top_k)
        return Route(chosen, softmax(best), scores)
    weights, chosen = top_k(softmax(scores), experts.top_k)
    return Route(chosen, weights, scores)


def _as_stack(call: Call, name: str, w: Any) -> Any:
    """Joins a list of QTensors. The stack is packed if they all are."""
    if not (isinstance(w, list | tuple) and any(isinstance(each, QTensor) for each in w)):
        return w
    if not all(isinstance(each, QTensor) and each.ndim == 2 for each in w):
        raise TypeError(f"Experts: {name} has QTensors, so it must have one matrix for each expert")
    try:
        joined = stack([each._with_matrix(each._standard(), is_packed=False) for each in w])
    except ValueError as error:
        raise call.error(f"{name}: {error}") from None
    return joined.pack() if all(each.is_packed for each in w) else joined


@Compiled
def _mixture(experts: Experts, x: Floats, precision: str) -> Floats:
    def project(w: Weight, h: Floats, bias: ArrayLike | None) -> Floats:
        y = q4_matvec(w, h, experts=chosen, precision=precision)
        return y if bias is None else add(y, dequantize(bias, chosen))

    chosen, weights, _ = route(experts, x)
    h = x[..., None, :]  # (..., 1, hidden)
    gates = project(experts.gate, h, experts.gate_bias)  # (..., k, intermediate)
    h = geglu(gates, project(experts.up, h, experts.up_bias), experts.activation)
    h = project(experts.down, h, experts.down_bias)  # (..., k, hidden)
    return weighted_sum(begin("moe_ffn", None), weights, h)


def moe_ffn(
    experts: Experts,
    x: ArrayLike,
    *,
    precision: str = "fast",
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Runs a mixture of experts in one native call. `x` and the result are `(..., hidden)`.

        weights, chosen = top_k(softmax(router @ x), experts.top_k)
        weights /= sum(weights)  # only if experts.normalize
        y = sum(weight * down[e] @ geglu(gate[e] @ x, up[e] @ x) for each weight and chosen e)

    Each bias is added to its matrix's product. A batch reads each chosen expert once.
    """
    call = begin("moe_ffn", backend)
    if not isinstance(experts, Experts):
        raise TypeError(f"moe_ffn: experts must be a fastq4.Experts, not {type(experts).__name__}")
    choice(call.function, "precision", precision, ROUNDINGS)
    floats, hidden = call.floats("x", x), experts.router.shape[1]  # type: ignore[union-attr]
    if floats.shape[-1:] != (hidden,):
        raise call.error(f"x has shape {floats.shape}, but must be (..., {hidden})")
    return run_into(_mixture, call, (experts, floats, precision), out, floats.shape)
