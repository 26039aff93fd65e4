"""Causal attention, and the cache of keys and values that it reads."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _fastq4
from .._core.arrays import FLOAT16, FLOAT32, INT64, Array, Floats
from .._core.checks import INT64_MAX, integer, number
from .._core.primitives import F16, F32, Attention, Copy, Operand
from .._core.settings import state
from .._tensor.cache_copies import outdate_copies
from .call import Call, begin
from .elementwise import split_heads

_TYPES = {FLOAT16: F16, FLOAT32: F32}


class CachedSoFar:
    """What `KVCache.append` returns while tracing: rows whose number is known only at run time."""

    def __init__(self, storage: Operand, length: Operand, slot: int, appended: int) -> None:
        self.storage, self.length, self.slot, self.appended = storage, length, slot, appended

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "cached keys and values cannot be traced except into causal_attention, "
            "since their length changes from call to call"
        )

    shape = property(refuse)
    __array__ = __getitem__ = __len__ = __add__ = __mul__ = __matmul__ = reshape = refuse


class CacheSnapshot(NamedTuple):
    keys: Array
    values: Array
    position: int


class KVCache:
    """Keys and values for up to `capacity` positions, stored as float16 or float32.

    It holds one sequence, so only one thread at a time may append to it.
    """

    __module__ = "fastq4"
    _keys: Operand  # (capacity, kv_heads, head_dim)
    _values: Operand

    def __init__(
        self, capacity: int, kv_heads: int, head_dim: int, dtype: DTypeLike = "float16"
    ) -> None:
        shape = (
            integer("KVCache", "capacity", capacity, 1),
            integer("KVCache", "kv_heads", kv_heads, 1),
            integer("KVCache", "head_dim", head_dim, 1, _fastq4.MAX_HEAD_DIM),
        )
        if dtype not in ("float16", "float32", np.float16, np.float32):
            raise ValueError(f"KVCache: dtype must be 'float16' or 'float32', not {dtype!r}")
        if state.trace is not None:
            raise TypeError(
                "KVCache: making one cannot be traced; pass it to the compiled function"
            )
        self._keys, self._values = np.zeros(shape, dtype), np.zeros(shape, dtype)
        self._position = 0

    @property
    def capacity(self) -> int:
        return int(self._keys.shape[0])

    @property
    def kv_heads(self) -> int:
        return int(self._keys.shape[1])

    @property
    def head_dim(self) -> int:
        return int(self._keys.shape[2])

    @property
    def dtype(self) -> np.dtype[Any]:
        return FLOAT16 if self._keys.dtype == FLOAT16 else FLOAT32

    @property
    def position(self) -> int:
        """How many positions are stored. In a compiled function it is a run-time value."""
        trace = state.trace
        return self._position if trace is None else trace.stand_in_for(self).position

    def append(self, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
        """Stores `(seq, kv_heads, head_dim)` rows; returns read-only views of all rows so far."""
        if state.trace is not None:
            return state.trace.stand_in_for(self).append(k, v)
        call, position = begin("KVCache.append", None), self._position
        keys, values = self._read_rows(call, k, v)
        end = self._claim_rows(call.function, position, len(keys))
        # Either may be a view of this cache's own rows, from before a `truncate`.
        keys, values = (
            rows.copy()
            if any(np.may_share_memory(rows, own) for own in self._snapshot()[:2])
            else rows
            for rows in (keys, values)
        )
        self._write(call, keys, values, np.array(position, INT64))
        self._position = end
        so_far = self._keys[:end], self._values[:end]
        for view in so_far:  # a GPU's own copy would miss a change
            view.flags.writeable = False
        return so_far

    def truncate(self, n: int) -> None:
        """Keeps the first `n` positions."""
        if state.trace is not None:
            raise TypeError("KVCache: reset and truncate cannot be traced; call them between runs")
        self._position = integer("KVCache.truncate", "n", n, 0, self._position)

    def reset(self) -> None:
        self.truncate(0)

    def __repr__(self) -> str:
        return (
            f"KVCache(capacity={self.capacity}, kv_heads={self.kv_heads}, "
            f"head_dim={self.head_dim}, dtype='{self.dtype}', position={self.position})"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled rows may be views, but programs know a cache's own views by their `base`."""
        vars(self).update(state)
        self._keys, self._values = (
            np.require(rows, None, ["O", "W"]) for rows in self._snapshot()[:2]
        )

    def _snapshot(self) -> CacheSnapshot:
        return CacheSnapshot(self._keys, self._values, self._position)

    def _claim_rows(self, function: str, position: int, count: int) -> int:
        """Before an append. Returns the position after it."""
        if position + count > self.capacity:
            raise ValueError(
                f"{function}: the cache is full: it holds {position} of its capacity of "
                f"{self.capacity} positions, and {count} more do not fit"
            )
        outdate_copies(self._keys, self._values, position)
        return position + count

    def _read_rows(self, call: Call, k: Any, v: Any) -> tuple[Operand, Operand]:
        keys, values = _read_keys_and_values(call, k, v)
        if split_heads(call, "k", keys.shape)[1:] != self._keys.shape[1:]:
            raise call.error(
                f"k has shape {keys.shape}, but the cache holds "
                f"(seq, {self.kv_heads}, {self.head_dim})"
            )
        return keys, values

    def _write(self, call: Call, keys: Operand, values: Operand, position: Operand) -> None:
        row = self.kv_heads * self.head_dim
        for rows, storage in ((keys, self._keys), (values, self._values)):
            source = rows, _TYPES[rows.dtype], (rows.size,), (1,)
            call.run(Copy(*source, storage, _TYPES[storage.dtype], position, row))


def _read_keys_and_values(call: Call, k: Any, v: Any) -> tuple[Operand, Operand]:
    keys, values = call.reals("k", k), call.reals("v", v)
    if keys.shape != values.shape:
        raise call.error(f"k has shape {keys.shape}, but v has {values.shape}")
    dtype = FLOAT16 if keys.dtype == values.dtype == FLOAT16 else FLOAT32
    return call.convert(keys, dtype), call.convert(values, dtype)


def _check_positions(call: Call, queries: int, keys: int) -> None:
    if queries > keys:
        raise call.error(f"q has {queries} positions, but k has only {keys}")


def causal_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    out: Floats | None = None,
    backend: str | None = None,
) -> Floats:
    """`softmax(scale * q @ k.T) @ v`, where no query sees a later position.

    `q` is `(seq, heads, dim)` or `(seq, dim)`. `k` and `v` may have fewer heads and more
    positions; the queries are the last ones. `scale` defaults to `dim ** -0.5`. `window` is how
    many positions a query sees, its own included.
    """
    call = begin("causal_attention", backend)
    queries = call.floats("q", q)
    seq, heads, dim = split_heads(call, "q", queries.shape)
    if isinstance(k, CachedSoFar) and isinstance(v, CachedSoFar) and k.length is v.length:
        keys, values = call.array("k", k.storage), call.array("v", v.storage)
        run_time_length, length = k.length, 0
        if seq > k.appended and state.trace is not None:
            state.trace.checks.append(
                lambda inputs: _check_positions(call, seq, inputs[k.slot].position + k.appended)
            )
    else:
        keys, values = _read_keys_and_values(call, k, v)
        run_time_length, length = None, split_heads(call, "k", keys.shape)[0]
        _check_positions(call, seq, length)

    _, kv_heads, key_dim = split_heads(call, "k", keys.shape)
    if key_dim != dim:
        raise call.error(f"q has heads of size {dim}, but k has {key_dim}")
    if not 1 <= dim <= _fastq4.MAX_HEAD_DIM:
        raise call.error(f"the head size must be from 1 to {_fastq4.MAX_HEAD_DIM}, not {dim}")
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise call.error(f"q has {heads} heads, which is no multiple of the {kv_heads} of k")
    scale = 1 / math.sqrt(dim) if scale is None else number(call.function, "scale", scale)
    window = INT64_MAX if window is None else integer(call.function, "window", window, 1)

    y: Floats = call.result(queries.shape, out)
    cached = keys, values, _TYPES[keys.dtype], run_time_length, length
    call.run(Attention(queries, *cached, y, seq, heads, kv_heads, dim, scale, window))
    return y
