"""Causal attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from .._core import _fastq4
from .._core.arrays import INT8, Floats
from .._core.checks import INT64_MAX, integer, number
from .._core.primitives import Attention
from .._tensor.kv_state import KVState
from .._tensor.q8_heads import Q8Heads, head_dim_of
from .call import Call, begin
from .elementwise import split_heads
from .kv_cache import ELEMENT_TYPES, KVCache, TracedRows, read_keys_and_values


def causal_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """Computes `softmax(scale * q @ k.T) @ v`, where no query sees a later position.

    `q` and the result are `(seq, heads, dim)` or `(seq, dim)`. `k` and `v` are
    `(positions, kv_heads, dim)`, and may have more positions and fewer heads than `q`. The queries
    are the last `seq` positions.

    `scale` defaults to `dim ** -0.5`. `window` is the number of positions that a query sees,
    counting its own. `sinks` is `(heads,)`: each is one more score in its head's softmax, whose
    value is zero, as in gpt-oss.
    """
    call = begin("causal_attention", backend)
    queries = call.floats("q", q)
    step = _plan(call, queries, k, v, scale=scale, window=window, sinks=sinks)
    y: Floats = call.result(queries.shape, out)
    call.run(step._replace(y=y))
    return y


def attend_each(
    q: Floats, k: Floats, v: Floats, caches: Sequence[KVCache], **settings: Any
) -> Floats:
    """Appends row `i` of `k` and `v` to cache `i`, and attends to that cache from row `i` of `q`.

    The arrays are `(len(caches), heads, dim)`. `settings` are those of `causal_attention`.
    """
    call = begin("causal_attention", None)
    queries = call.floats("q", q)
    y: Floats = call.new(queries.shape)
    cached = [cache.append(k[i : i + 1], v[i : i + 1]) for i, cache in enumerate(caches)]
    for i, rows in enumerate(cached):
        call.run(_plan(call, queries[i : i + 1], *rows, **settings)._replace(y=y[i : i + 1]))
    return y


def _plan(
    call: Call,
    queries: Floats,
    k: Any,
    v: Any,
    *,
    scale: float | None,
    window: int | None,
    sinks: Any,
) -> Attention:
    """Checks the arguments, and returns the step without its result."""
    seq, heads, dim = split_heads(call, "q", queries.shape)
    kv = _read_state(call, k, v)
    _check_enough_keys(call, seq, kv)

    kv_heads, key_dim = split_heads(call, "k", kv.keys.shape)[1], head_dim_of(kv.keys)
    if key_dim != dim:
        raise call.error(f"q has heads of size {dim}, but k has {key_dim}")
    if not 1 <= dim <= _fastq4.MAX_HEAD_DIM:
        raise call.error(f"the head size must be from 1 to {_fastq4.MAX_HEAD_DIM}, not {dim}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise call.error(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k")
    scale = 1 / math.sqrt(dim) if scale is None else number(call.function, "scale", scale)
    window = INT64_MAX if window is None else integer(call.function, "window", window, 1)
    if sinks is not None and (sinks := call.floats("sinks", sinks)).shape != (heads,):
        raise call.error(f"sinks has shape {sinks.shape}, but q has {heads} heads")

    cached = kv.keys, kv.values, ELEMENT_TYPES[kv.keys.dtype], kv.start, kv.length
    return Attention(queries, *cached, None, seq, heads, kv_heads, dim, scale, window, sinks)


def _read_state(call: Call, k: Any, v: Any) -> KVState:
    """Plain arrays are treated as a full cache."""
    if isinstance(k, TracedRows) and isinstance(v, TracedRows) and k.state is v.state:
        return k.state._replace(keys=call.array("k", k.array), values=call.array("v", v.array))
    if isinstance(k, Q8Heads) and isinstance(v, Q8Heads) and k.shape == v.shape:
        keys = call.convert(call.array("k", k.stored), INT8)
        values = call.convert(call.array("v", v.stored), INT8)
    else:
        keys, values = read_keys_and_values(call, k, v)
    return KVState(keys, values, split_heads(call, "k", keys.shape)[0])


def _check_enough_keys(call: Call, queries: int, kv: KVState) -> None:
    if queries <= kv.length:
        return
    function, length = call.function, kv.length

    def check(start: int | None) -> None:
        keys = (start or 0) + length
        if queries > keys:
            raise ValueError(f"{function}: q has {queries} positions, but k has only {keys}")

    call.check(check, kv.start)
