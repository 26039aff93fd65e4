"""`full_layer`: attention and the feed-forward network, with their norms and residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from .._compiler.compile import Compiled
from .._core.arrays import Floats
from .._core.checks import choice
from .._ops.attention import attend_each, causal_attention
from .._ops.call import Call, begin
from .._ops.elementwise import add, geglu
from .._ops.kv_cache import KVCache
from .._ops.products import ROUNDINGS, q4_matvec
from .composite import (
    OptionalVector,
    optional_norm,
    run_into,
)
from .layer import Layer
from .moe import moe_ffn
from .positions import apply_temperature, rotate

Caches = KVCache | tuple[KVCache, ...] | None


def _positions(cache: Caches) -> Any:
    """The position of the first row of `x`, or for several caches, that of each row."""
    if isinstance(cache, tuple) and cache:
        return begin("full_layer", None).integers("position", [each.position for each in cache])
    return cache.position if isinstance(cache, KVCache) else 0


def _attend(layer: Layer, q: Floats, k: Floats, v: Floats, cache: Caches) -> Floats:
    settings: dict[str, Any] = {
        "scale": layer.attn_scale,
        "window": layer.window,
        "sinks": layer.attn_sinks,
    }
    if isinstance(cache, tuple):
        return attend_each(q, k, v, cache, **settings)
    if cache is not None:
        k, v = cache.append(k, v)  # (positions so far, kv_heads, dim)
    return causal_attention(q, k, v, **settings)


@Compiled
def _transformer_layer(layer: Layer, x: Floats, cache: Caches, precision: str) -> Floats:
    def project(w: Any, h: Floats, bias: OptionalVector = None) -> Floats:
        y = q4_matvec(w, h, precision=precision)
        return y if bias is None else add(y, bias)

    def norm_and_rope(h: Floats, norm: OptionalVector) -> Floats:
        return rotate(layer, optional_norm(h, norm, eps), position)

    shape, eps = x.shape, layer.eps
    x = x.reshape(-1, shape[-1])  # (seq, hidden)
    seq, dim = len(x), layer.q.shape[0] // layer.heads  # type: ignore[union-attr]
    position = _positions(cache)

    h = optional_norm(x, layer.attn_norm, eps)
    q = project(layer.q, h, layer.q_bias).reshape(seq, layer.heads, dim)
    q = apply_temperature(layer, norm_and_rope(q, layer.q_norm), position)
    k = project(layer.k, h, layer.k_bias).reshape(seq, layer.kv_heads, dim)
    k = norm_and_rope(k, layer.k_norm)
    v = project(layer.v, h, layer.v_bias).reshape(seq, layer.kv_heads, dim)
    h = _attend(layer, q, k, v, cache)
    h = optional_norm(h.reshape(seq, layer.heads * dim), layer.attn_sub_norm, eps)
    x = add(x, optional_norm(project(layer.o, h, layer.o_bias), layer.post_attn_norm, eps))

    h = optional_norm(x, layer.ffn_norm, eps)
    if layer.experts is not None:
        h = moe_ffn(layer.experts, h, precision=precision)
    else:
        h = geglu(project(layer.gate, h), project(layer.up, h), layer.activation)  # (seq, inner)
        h = project(layer.down, optional_norm(h, layer.ffn_sub_norm, eps))
    return add(x, optional_norm(h, layer.post_ffn_norm, eps)).reshape(shape)


def full_layer(
    layer: Layer,
    x: ArrayLike,
    cache: KVCache | Sequence[KVCache] | None = None,
    *,
    precision: str = "fast",
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Runs a transformer layer in one native call. `x` and the result are `(seq, hidden)` or
    `(hidden,)`.

        h = attn_norm(x)
        h = attention(rope(q_norm(q @ h)), rope(k_norm(k @ h)), v @ h)
        x = x + post_attn_norm(o @ attn_sub_norm(h))
        h = ffn_norm(x)
        x = x + post_ffn_norm(down @ ffn_sub_norm(geglu(gate @ h, up @ h)))

    A layer with experts has `post_ffn_norm(moe_ffn(experts, h))` in the last line.

    With a cache, `x` starts at `cache.position`, and its keys and values are appended. Without
    one, it starts at position 0. With a list of caches, row `i` of `x` is the next position of
    cache `i`, and the weights are read once for all of them.
    """
    call = begin("full_layer", backend)
    if not isinstance(layer, Layer):
        raise TypeError(f"full_layer: layer must be a fastq4.Layer, not {type(layer).__name__}")
    choice(call.function, "precision", precision, ROUNDINGS)
    floats = call.floats("x", x)
    hidden = layer.q.shape[1]  # type: ignore[union-attr]
    if floats.ndim not in (1, 2) or floats.shape[-1] != hidden:
        raise call.error(f"x has shape {floats.shape}, but must be (seq, {hidden}) or ({hidden},)")
    caches = _read_caches(call, layer, cache, len(floats) if floats.ndim == 2 else 1)
    return run_into(_transformer_layer, call, (layer, floats, caches, precision), out, floats.shape)


def _read_caches(call: Call, layer: Layer, cache: Any, rows: int) -> Caches:
    if cache is None:
        return None
    if not isinstance(cache, list | tuple):
        return _check_cache(call, layer, "cache", cache, "a KVCache, a list of them or None")
    caches = tuple(
        _check_cache(call, layer, f"cache[{i}]", each, "a KVCache") for i, each in enumerate(cache)
    )
    if len(caches) != rows:
        raise call.error(f"x has {rows} rows, but needs one for each of {len(caches)} caches")
    if len(set(caches)) < rows:
        raise call.error("a cache is in the list twice; each sequence needs its own")
    return caches


def _check_cache(call: Call, layer: Layer, name: str, cache: Any, wanted: str) -> KVCache:
    if not isinstance(cache, KVCache):
        raise TypeError(f"full_layer: {name} must be {wanted}, not {type(cache).__name__}")
    dim = layer.q.shape[0] // layer.heads  # type: ignore[union-attr]
    if (cache.kv_heads, cache.head_dim) != (layer.kv_heads, dim):
        raise call.error(
            f"{name} holds {cache.kv_heads} heads of size {cache.head_dim}, "
            f"but the layer has {layer.kv_heads} KV heads of size {dim}"
        )
    return cache
