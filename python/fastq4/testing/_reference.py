"""`Reference`: every operation in plain NumPy, with the same arguments as the real one."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._core.arrays import Array
from .._layers import Experts, Layer
from .._ops.kv_cache import KVCache
from .._tensor.q8 import Q8
from .._tensor.q8_heads import Q8Heads
from .._tensor.qtensor import QTensor
from ._decoders import decode, with_rounded_levels


class Reference:
    """NumPy implementations of fastq4's operations, which compute in and return `dtype`.

    With `rounds=True`, `precision="fast"` rounds the activations to int8 before a product with
    quantized weights, as the CPU does, and with them the levels of `nf4` and `fp4`. Use
    `rounds=False` to check a GPU, which does not round.
    """

    def __init__(self, dtype: DTypeLike = np.float64, *, rounds: bool = True) -> None:
        self.rounds = rounds
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def _floats(self, x: Any) -> Array:
        if isinstance(x, Q8):
            return np.repeat(self._floats(x.scales), 32, axis=-1) * x.values
        return np.asarray(decode(x) if isinstance(x, QTensor) else x, self.dtype)

    def _uses_int8(self, w: Any, x: Any, precision: str) -> bool:
        has_kernels = isinstance(w, QTensor) and w._format.has_int8_kernels
        return self.rounds and has_kernels and (precision != "float32" or isinstance(x, Q8))

    def _weights(self, w: Any, x: Any, precision: str) -> Array:
        return self._floats(with_rounded_levels(w) if self._uses_int8(w, x, precision) else w)

    def _activations(self, w: Any, x: Any, precision: str) -> Array:
        is_rounded = self._uses_int8(w, x, precision) and not isinstance(x, Q8)
        return self._floats(self.quantize_q8(x) if is_rounded else x)

    def dequantize(self, w: Any, rows: Any = None, *, scale: float = 1.0) -> Array:
        """`w * scale` in the shape of `w`, or `w[rows] * scale` of shape (*rows.shape, cols)."""
        values = self._floats(w)
        return (values if rows is None else values[np.asarray(rows)]) * self.dtype.type(scale)

    def quantize_q8(self, x: Any) -> Q8:
        """Rounds `x` (..., n) to int8 values (..., n) with scales (..., n / 32).

        It computes in float32 whatever `dtype` is, so that ties round as in the real operation.
        """
        x = np.asarray(x, np.float32)
        groups = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
        scales = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127)
        usable = np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)
        values = np.rint(np.divide(groups, scales, out=np.zeros_like(groups), where=usable))
        return Q8(values.astype(np.int8).reshape(x.shape), scales[..., 0])

    def q4_matvec(self, w: Any, x: Any, *, precision: str = "fast", experts: Any = None) -> Array:
        """`x @ w.T`, from `w` (rows, cols) and `x` (..., cols) to (..., rows).

        With `experts` (..., k), `w` is (experts, rows, cols), `x` broadcasts to (..., k, cols), and
        the result is (..., k, rows).
        """
        if isinstance(w, QTensor) and w.stored is not w:  # x is rounded in the stored order
            precision = "float32" if isinstance(x, Q8) else precision
            x = self._floats(x) if w.input_scales is None else self._floats(x) * w.input_scales
            if (order := w.column_order) is not None:
                x = np.where(order >= 0, x[..., order], 0)
            return self.q4_matvec(w.stored, x, precision=precision, experts=experts)
        values, x = self._weights(w, x, precision), self._activations(w, x, precision)
        if experts is None:
            return x @ values.T
        experts = np.asarray(experts)
        x = np.broadcast_to(x, (*experts.shape, x.shape[-1]))
        y = np.empty((*experts.shape, values.shape[1]), self.dtype)
        for expert in np.unique(experts):
            y[experts == expert] = x[experts == expert] @ values[expert].T
        return y

    def q4_matvec_pair(
        self, w1: Any, w2: Any, x: Any, *, precision: str = "fast"
    ) -> tuple[Array, Array]:
        """`(x @ w1.T, x @ w2.T)`, each as in `q4_matvec`."""
        first, second = (self.q4_matvec(w, x, precision=precision) for w in (w1, w2))
        return first, second

    def q4_vecmat(self, a: Any, w: Any) -> Array:
        """`a @ w`, from `a` (..., rows) and `w` (rows, cols) to (..., cols)."""
        return self._floats(a) @ self._floats(w)

    def matmul(self, a: Any, b: Any) -> Array:
        """`a @ b`, from (..., k) and (k, n) to (..., n)."""
        return self._floats(a) @ self._floats(b)

    def matmul_transb(self, a: Any, b: Any) -> Array:
        """`a @ b.T`, from (..., k) and (n, k) to (..., n)."""
        return self._floats(a) @ self._floats(b).T

    def geglu(self, gate: Any, up: Any, activation: str) -> Array:
        """`activation(gate) * up`, or gpt-oss's "clamped_swiglu". All have one shape."""
        x = self._floats(gate)
        if activation == "clamped_swiglu":
            x = np.minimum(x, 7)
            return self.multiply(
                x * (1 + np.tanh(1.702 * x / 2)) / 2, self._floats(up).clip(-7, 7) + 1
            )
        if activation == "silu":
            active = x * (1 + np.tanh(x / 2)) / 2
        elif activation == "gelu_tanh":
            active = x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2
        else:
            active = np.maximum(x, 0) ** 2
        return active * self._floats(up)

    def add(self, a: Any, b: Any) -> Array:
        """`a + b`, with NumPy's broadcasting."""
        return self._floats(a) + self._floats(b)

    def multiply(self, a: Any, b: Any) -> Array:
        """`a * b`, with NumPy's broadcasting."""
        return self._floats(a) * self._floats(b)

    def scale(self, x: Any, factor: float) -> Array:
        """`x * factor`, in the shape of `x`."""
        return self._floats(x) * factor

    def rms_norm(self, x: Any, weight: Any = None, *, eps: float = 1e-6) -> Array:
        """`x / sqrt(mean(x**2) + eps) * weight` over the last axis of `x` (..., n)."""
        x = self._floats(x)
        y: Array = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
        return y if weight is None else self.multiply(y, weight)

    def softmax(self, x: Any, *, scale: float = 1.0) -> Array:
        """`exp(scale * x) / sum(exp(scale * x))` over the last axis of `x` (..., n)."""
        x = self._floats(x) * scale
        weights: Array = np.exp(x - x.max(axis=-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(axis=-1, keepdims=True)
        return weights

    def top_k(self, x: Any, k: int) -> tuple[Array, Array]:
        """The `k` largest of `x` (..., n) and their indices, each (..., k). NaN is the largest."""
        x = self._floats(x)
        indices = np.lexsort([-x, ~np.isnan(x)])[..., :k].astype(np.int64)
        return np.take_along_axis(x, indices, axis=-1), indices

    def concatenate(self, arrays: Sequence[Any], axis: int = -1) -> Array:
        """The arrays joined along `axis`."""
        return np.concatenate([self._floats(array) for array in arrays], axis)

    def rope(
        self,
        x: Any,
        position: Any = 0,
        *,
        base: float = 10000.0,
        style: str = "half",
        freq_factors: Any = None,
    ) -> Array:
        """Rotary position embedding of `x` (seq, ..., dim), in the same shape.

        `position` is that of the first row, or one for each row. `freq_factors` is (dim / 2,).
        """
        x = self._floats(x)
        pairs = x.shape[-1] // 2
        positions = position + np.arange(len(x)) if np.ndim(position) == 0 else np.asarray(position)
        frequencies = base ** (-np.arange(pairs) / pairs)
        if freq_factors is not None:
            frequencies = frequencies / np.asarray(freq_factors, np.float64)
        angles = np.outer(positions, frequencies).reshape(len(x), *(1,) * (x.ndim - 2), pairs)
        cos, sin = self._floats(np.cos(angles)), self._floats(np.sin(angles))
        first = np.s_[..., :pairs] if style == "half" else np.s_[..., 0::2]
        second = np.s_[..., pairs:] if style == "half" else np.s_[..., 1::2]
        y = np.empty_like(x)
        y[first] = x[first] * cos - x[second] * sin
        y[second] = x[second] * cos + x[first] * sin
        return y

    def causal_attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: Any = None,
    ) -> Array:
        """Attention of `q` (queries, heads, dim) over `k` and `v` (keys, kv_heads, dim).

        The queries are the last positions, and the result has the shape of `q`. A single head may
        leave out its axis.
        """
        shape = np.shape(q)
        q, k, v = (self._floats(a) for a in (q, k, v))
        q, k, v = (a.transpose(1, 0, 2) if a.ndim == 3 else a[None] for a in (q, k, v))
        (heads, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
        grouped = q.reshape(kv_heads, heads // kv_heads, queries, dim)
        scores = grouped @ k[:, None].swapaxes(-1, -2) * (dim**-0.5 if scale is None else scale)
        distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores[..., (distance < 0) | (distance >= (window or keys))] = -np.inf
        top = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - top)
        total = weights.sum(axis=-1, keepdims=True)
        if sinks is not None:
            with np.errstate(over="ignore"):
                total += np.exp(self._floats(sinks).reshape(kv_heads, -1, 1, 1) - top)
        y: Array = weights @ v[:, None] / total
        return y.reshape(heads, queries, dim).transpose(1, 0, 2).reshape(shape)

    def multi_layer_ffn(
        self,
        layers: Sequence[Sequence[Any]],
        x: Any,
        *,
        activation: str = "silu",
        residual: bool = False,
        eps: float = 1e-6,
        precision: str = "fast",
    ) -> Array:
        """Applies each `(gate, up, down[, norm])` in turn, from and to (..., hidden)."""
        decoded: dict[object, Array] = {}  # layers that hold the same bytes are decoded once

        def product(w: Any, h: Array) -> Array:
            key = fingerprint(w)
            if key not in decoded:
                decoded[key] = self._weights(w, h, precision)
                if len(decoded) > 3:
                    del decoded[next(iter(decoded))]
            return self._activations(w, h, precision) @ decoded[key].T

        y = self._floats(x)
        for gate, up, down, *norm in layers:
            h = y if not norm or norm[0] is None else self.rms_norm(y, norm[0], eps=eps)
            h = product(down, self.geglu(product(gate, h), product(up, h), activation))
            y = y + h if residual else h
        return y

    def moe_ffn(self, experts: Experts, x: Any, *, precision: str = "fast") -> Array:
        """A mixture of experts, from and to (..., hidden)."""

        def project(w: Any, h: Array, bias: Any) -> Array:
            y = self.q4_matvec(w, h, experts=chosen, precision=precision)
            return y if bias is None else self.add(y, self._floats(bias)[chosen])

        scores = self.q4_matvec(experts.router, x, precision="float32")
        if experts.router_bias is not None:
            scores = self.add(scores, experts.router_bias)
        weights, chosen = self.top_k(self.softmax(scores), experts.top_k)
        if experts.normalize:
            weights /= weights.sum(axis=-1, keepdims=True)
        h = self._floats(x)[..., None, :]
        gates = project(experts.gate, h, experts.gate_bias)
        h = self.geglu(gates, project(experts.up, h, experts.up_bias), experts.activation)
        y: Array = (weights[..., None] * project(experts.down, h, experts.down_bias)).sum(axis=-2)
        return y

    def _cached(self, stored: Array, rows: Array) -> Array:
        """A cache's stored keys or values, followed by `rows` rounded as it would store them."""
        if stored.dtype != np.int8:
            return np.concatenate([stored, rows.astype(stored.dtype)])
        values, scales = self.quantize_q8(rows)
        return np.concatenate([np.asarray(Q8Heads(stored)), values * scales.repeat(32, axis=-1)])

    def full_layer(
        self, layer: Layer, x: Any, cache: KVCache | None = None, *, precision: str = "fast"
    ) -> Array:
        """One transformer layer, from `x` (seq, hidden) or (hidden,) to the same shape.

        It attends to the positions in `cache`, but unlike the real operation does not append to it.
        """

        def project(w: Any, h: Array, bias: Any = None) -> Array:
            y = self.q4_matvec(w, h, precision=precision)
            return y if bias is None else self.add(y, bias)

        def norm(h: Array, weight: Any) -> Array:
            return h if weight is None else self.rms_norm(h, weight, eps=layer.eps)

        def split(h: Array, heads: int) -> Array:
            return h.reshape(len(h), heads, h.shape[1] // heads)

        def rotate(h: Array) -> Array:
            base, style, factors = layer.rope_base, layer.rope_style, layer.rope_factors
            part = h[..., : layer.rope_dim]  # a view
            part[...] = self.rope(part, position, base=base, style=style, freq_factors=factors)
            part *= layer.rope_amplitude
            return h

        position = 0 if cache is None else cache.position
        y = np.atleast_2d(self._floats(x))
        h = norm(y, layer.attn_norm)
        q = rotate(norm(split(project(layer.q, h, layer.q_bias), layer.heads), layer.q_norm))
        periods = (position + np.arange(len(q))) // layer.temperature_length
        q *= 1 + layer.temperature_scale * np.log(1 + periods)[:, None, None]
        k = rotate(norm(split(project(layer.k, h, layer.k_bias), layer.kv_heads), layer.k_norm))
        v = split(project(layer.v, h, layer.v_bias), layer.kv_heads)
        if cache is not None:
            k = self._cached(cache._state.keys[: cache._state.length], k)
            v = self._cached(cache._state.values[: cache._state.length], v)
        h = self.causal_attention(
            q, k, v, scale=layer.attn_scale, window=layer.window, sinks=layer.attn_sinks
        )
        h = norm(h.reshape(len(h), h.shape[1] * h.shape[2]), layer.attn_sub_norm)
        y = y + norm(project(layer.o, h, layer.o_bias), layer.post_attn_norm)
        h = norm(y, layer.ffn_norm)
        if layer.experts is not None:
            h = self.moe_ffn(layer.experts, h, precision=precision)
        else:
            h = self.geglu(project(layer.gate, h), project(layer.up, h), layer.activation)
            h = project(layer.down, norm(h, layer.ffn_sub_norm))
        y = y + norm(h, layer.post_ffn_norm)
        return y.reshape(np.shape(x))


def fingerprint(w: Any) -> object:
    """A hashable key that is equal for QTensors with the same format, shape and bytes."""
    if not isinstance(w, QTensor):
        return id(w)
    digest = hashlib.sha1(usedforsecurity=False)
    for plane in (w.stored.data, w.scales, w.biases, w.column_order, w.input_scales):
        if plane is not None:
            digest.update(plane.reshape(-1).view(np.uint8).data)
    return w.format, w.shape, digest.digest()


reference = Reference()
