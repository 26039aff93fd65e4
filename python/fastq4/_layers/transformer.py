"""Composite operations: short functions over the primitives, each run as one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _fastq4
from .._compiler.compile import Compiled
from .._compiler.traced import Traced
from .._core.arrays import Floats, Shape, check_weight_dtype
from .._core.checks import choice, integer, number
from .._core.dlpack import can_move
from .._core.primitives import ACTIVATIONS
from .._ops.attention import KVCache, causal_attention
from .._ops.call import Call, begin
from .._ops.elementwise import ROPE_STYLES, add, geglu, rms_norm, rope
from .._ops.products import ROUNDS, q4_matvec, read_activations
from .._ops.quantize import Q8
from .._ops.weights import Weight, read_weights
from .._tensor.qtensor import QTensor, Transposed

_Vector = ArrayLike | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """The weights and settings of one transformer layer; `full_layer` says where each is used.

    Norm weights multiply as given, and a norm that is `None` is left out. Shapes are checked here.
    """

    __module__ = "fastq4"

    q: Weight
    k: Weight
    v: Weight
    o: Weight
    gate: Weight
    up: Weight
    down: Weight
    heads: int
    kv_heads: int
    q_bias: _Vector = None
    k_bias: _Vector = None
    v_bias: _Vector = None
    o_bias: _Vector = None
    attn_norm: _Vector = None
    q_norm: _Vector = None
    k_norm: _Vector = None
    attn_sub_norm: _Vector = None
    post_attn_norm: _Vector = None
    ffn_norm: _Vector = None
    ffn_sub_norm: _Vector = None
    post_ffn_norm: _Vector = None
    eps: float = 1e-6
    activation: str = "silu"
    attn_scale: float | None = None
    window: int | None = None
    rope_base: float = 10000.0
    rope_style: str = "half"
    rope_factors: _Vector = None

    def __post_init__(self) -> None:
        call, fields = begin("Layer", None), vars(self)
        for name in ("heads", "kv_heads", *(("window",) if self.window is not None else ())):
            fields[name] = integer("Layer", name, fields[name], 1)
        fields["eps"] = number("Layer", "eps", self.eps, least=0)
        fields["rope_base"] = number("Layer", "rope_base", self.rope_base, least=1)
        if self.attn_scale is not None:
            fields["attn_scale"] = number("Layer", "attn_scale", self.attn_scale)
        choice("Layer", "activation", self.activation, ACTIVATIONS)
        choice("Layer", "rope_style", self.rope_style, ROPE_STYLES)

        fields["q"], fields["gate"] = (_as_operand(call, n, fields[n]) for n in ("q", "gate"))
        for name, (shape, meaning) in self._shapes(call).items():
            if fields[name] is not None or len(shape) == 2:
                fields[name] = _as_operand(call, name, fields[name])
                _check_shape(call, name, fields[name], shape, meaning)

    def _shapes(self, call: Call) -> dict[str, tuple[Shape, str]]:
        q_width, hidden = _matrix_shape(call, "q", self.q)
        inner = _matrix_shape(call, "gate", self.gate)[0]
        dim, spare = divmod(q_width, self.heads)
        if spare or dim % 2 or not dim:
            raise call.error(f"q has {q_width} rows, which are not {self.heads} heads of even size")
        if dim > _fastq4.MAX_HEAD_DIM:
            raise call.error(f"the head size is {dim}, but the most is {_fastq4.MAX_HEAD_DIM}")
        if self.heads % self.kv_heads:
            raise call.error(f"heads is {self.heads}, no multiple of kv_heads, {self.kv_heads}")
        kv_width = self.kv_heads * dim
        groups: list[tuple[str, Shape, str]] = [
            ("k v", (kv_width, hidden), "(kv_heads * head_dim, hidden)"),
            ("o", (hidden, q_width), "(hidden, heads * head_dim)"),
            ("gate up", (inner, hidden), "(intermediate, hidden)"),
            ("down", (hidden, inner), "(hidden, intermediate)"),
            ("q_bias attn_sub_norm", (q_width,), "(heads * head_dim,)"),
            ("k_bias v_bias", (kv_width,), "(kv_heads * head_dim,)"),
            ("o_bias attn_norm post_attn_norm ffn_norm post_ffn_norm", (hidden,), "(hidden,)"),
            ("q_norm k_norm", (dim,), "(head_dim,)"),
            ("ffn_sub_norm", (inner,), "(intermediate,)"),
            ("rope_factors", (dim // 2,), "(head_dim / 2,)"),
        ]
        return {name: (shape, why) for names, shape, why in groups for name in names.split()}


def _as_operand(call: Call, name: str, value: Any) -> Any:
    """One value for `describe`, which would take a list for many."""
    if type(value) is np.ndarray or isinstance(value, QTensor | Transposed | Traced):
        return value
    array = call.array(name, value)
    if isinstance(value, bytes) or array.dtype.kind in "OSU":
        check_weight_dtype(call.function, name, value, array.dtype)
    return value if can_move(value) else array  # such a tensor is viewed afresh on each call


def _matrix_shape(call: Call, name: str, w: Any) -> Shape:
    shape = read_weights(call, name, w).shape
    if len(shape) != 2:
        raise call.error(f"{name} must be a matrix, but has shape {shape}")
    return shape


def _check_shape(call: Call, name: str, value: Any, wanted: Shape, meaning: str) -> None:
    shape = _matrix_shape(call, name, value) if len(wanted) == 2 else call.reals(name, value).shape
    if shape != wanted:
        raise call.error(f"{name} has shape {shape}, but must be {meaning} = {wanted}")


def _norm(x: Floats, weight: _Vector, eps: float) -> Floats:
    return x if weight is None else rms_norm(x, weight, eps=eps)


def _run(
    compiled: Compiled, call: Call, arguments: tuple[Any, ...], out: Any, shape: Shape
) -> Floats:
    if out is None:
        y: Floats = compiled.run(call, arguments, {})
        return y
    _note_inputs(call, arguments)
    y = call.result(shape, out)
    y[...] = compiled.run(call, arguments, {})
    return y


def _note_inputs(call: Call, value: Any) -> None:
    """So that an `out` that overlaps a weight is seen."""
    if isinstance(value, tuple | list | Layer):
        for item in vars(value).values() if isinstance(value, Layer) else value:
            _note_inputs(call, item)
    elif isinstance(value, QTensor | Transposed):
        read_weights(call, "a weight", value)
    elif isinstance(value, np.ndarray) or can_move(value):
        call.array("an input", value)


@Compiled
def _pair(w1: Weight, w2: Weight, x: Floats | Q8, precision: str) -> tuple[Floats, Floats]:
    call = begin("q4_matvec_pair", None)
    shape = read_activations(call, x)[1]
    for name, w in (("w1", w1), ("w2", w2)):
        cols = _matrix_shape(call, name, w)[1]
        if shape[-1:] != (cols,):
            raise call.error(f"x has shape {shape}, but {name} has {cols} columns")
    return q4_matvec(w1, x, precision=precision), q4_matvec(w2, x, precision=precision)


def q4_matvec_pair(
    w1: Weight,
    w2: Weight,
    x: ArrayLike | Q8,
    *,
    precision: str = "fast",
    backend: str | None = None,
) -> tuple[Floats, Floats]:
    """`q4_matvec(w1, x), q4_matvec(w2, x)`, with `x` quantized once and one dispatch."""
    call = begin("q4_matvec_pair", backend)
    choice(call.function, "precision", precision, ROUNDS)
    if isinstance(x, Q8):
        x = Q8(call.array("x.values", x.values), call.floats("x.scales", x.scales))
    else:
        x = call.floats("x", x)
    weights = _as_operand(call, "w1", w1), _as_operand(call, "w2", w2)
    both: tuple[Floats, Floats] = _pair.run(call, (*weights, x, precision), {})
    return both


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
        inner = _matrix_shape(call, f"{name} gate", gate)[0]
        out_width = width if residual else _matrix_shape(call, f"{name} down", down)[0]
        _check_shape(call, f"{name} gate", gate, (inner, width), "(intermediate, x's width)")
        _check_shape(call, f"{name} up", up, (inner, width), "that of gate")
        _check_shape(call, f"{name} down", down, (out_width, inner), "(hidden, intermediate)")
        if norm is not None:
            _check_shape(call, f"{name} norm weight", norm, (width,), "(x's width,)")

        h = _norm(x, norm, eps)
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
    """Feed-forward layers in turn, in one dispatch. `x` is `(..., hidden)`.

    Each layer is `(gate, up, down)` or `(gate, up, down, norm_weight)`: an optional RMS norm, then
    `down @ geglu(gate @ x, up @ x)`, to which `x` is added if `residual`.
    """
    call = begin("multi_layer_ffn", backend)
    choice(call.function, "activation", activation, ACTIVATIONS)
    choice(call.function, "precision", precision, ROUNDS)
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
        parts = [None if p is None else _as_operand(call, f"layers[{index}]", p) for p in layer]
        stack.append((*parts, None)[:4])
    eps = number(call.function, "eps", eps, least=0)
    shape = floats.shape
    if stack and out is not None:
        shape = (*shape[:-1], _matrix_shape(call, "the last down", stack[-1][2])[0])
    arguments = (stack, floats, activation, bool(residual), eps, precision)
    return _run(_ffn_stack, call, arguments, out, shape)


@Compiled
def _transformer_layer(layer: Layer, x: Floats, cache: KVCache | None, precision: str) -> Floats:
    def project(w: Weight, h: Floats, bias: _Vector = None) -> Floats:
        y = q4_matvec(w, h, precision=precision)
        return y if bias is None else add(y, bias)

    def turn(h: Floats, norm: _Vector) -> Floats:
        settings = {"base": layer.rope_base, "style": layer.rope_style}
        return rope(_norm(h, norm, eps), position, freq_factors=layer.rope_factors, **settings)  # type: ignore[arg-type]

    shape, eps = x.shape, layer.eps
    x = x.reshape(-1, shape[-1])  # (seq, hidden)
    seq, dim = len(x), layer.q.shape[0] // layer.heads  # type: ignore[union-attr]
    position = 0 if cache is None else cache.position

    h = _norm(x, layer.attn_norm, eps)
    q = turn(project(layer.q, h, layer.q_bias).reshape(seq, layer.heads, dim), layer.q_norm)
    k = turn(project(layer.k, h, layer.k_bias).reshape(seq, layer.kv_heads, dim), layer.k_norm)
    v = project(layer.v, h, layer.v_bias).reshape(seq, layer.kv_heads, dim)
    if cache is not None:
        k, v = cache.append(k, v)  # (positions so far, kv_heads, dim)
    h = causal_attention(q, k, v, scale=layer.attn_scale, window=layer.window)
    h = _norm(h.reshape(seq, layer.heads * dim), layer.attn_sub_norm, eps)
    x = add(x, _norm(project(layer.o, h, layer.o_bias), layer.post_attn_norm, eps))

    h = _norm(x, layer.ffn_norm, eps)
    h = geglu(project(layer.gate, h), project(layer.up, h), layer.activation)  # (seq, inner)
    h = project(layer.down, _norm(h, layer.ffn_sub_norm, eps))
    return add(x, _norm(h, layer.post_ffn_norm, eps)).reshape(shape)


def full_layer(
    layer: Layer,
    x: ArrayLike,
    cache: KVCache | None = None,
    *,
    precision: str = "fast",
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """A whole transformer layer on `(seq, hidden)` or `(hidden,)`, in one dispatch:

        h = attn_norm(x)
        h = attention(rope(q_norm(q @ h)), rope(k_norm(k @ h)), v @ h)
        x = x + post_attn_norm(o @ attn_sub_norm(h))
        h = ffn_norm(x)
        x = x + post_ffn_norm(down @ ffn_sub_norm(geglu(gate @ h, up @ h)))

    With a cache, `x` starts at `cache.position` and is appended; without one, at position 0.
    """
    call = begin("full_layer", backend)
    if not isinstance(layer, Layer):
        raise TypeError(f"full_layer: layer must be a fastq4.Layer, not {type(layer).__name__}")
    if not isinstance(cache, KVCache | None):
        raise TypeError(f"full_layer: cache must be a KVCache or None, not {type(cache).__name__}")
    choice(call.function, "precision", precision, ROUNDS)
    floats = call.floats("x", x)
    q_width, hidden = layer.q.shape  # type: ignore[union-attr]
    if floats.ndim not in (1, 2) or floats.shape[-1] != hidden:
        raise call.error(f"x has shape {floats.shape}, but must be (seq, {hidden}) or ({hidden},)")
    dim = q_width // layer.heads
    if cache is not None and cache._keys.shape[1:] != (layer.kv_heads, dim):
        raise call.error(
            f"cache holds {cache.kv_heads} heads of size {cache.head_dim}, "
            f"but the layer has {layer.kv_heads} KV heads of size {dim}"
        )
    return _run(_transformer_layer, call, (layer, floats, cache, precision), out, floats.shape)
