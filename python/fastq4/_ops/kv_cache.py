"""KVCache: the keys and values that attention reads while decoding."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._core import _fastq4
from .._core.arrays import FLOAT16, FLOAT32, INT8, INT64, Array
from .._core.checks import FLOAT32_MAX, integer
from .._core.primitives import F16, F32, GROUP, Q8_HEAD, Copy, Operand
from .._core.tracing import refuse_while_tracing, tracing
from .._tensor.kv_state import KVState
from .._tensor.q8_heads import Q8Heads, head_bytes, head_dim_of
from .call import Call, Fail, begin
from .elementwise import split_heads

ELEMENT_TYPES = {FLOAT16: F16, FLOAT32: F32, INT8: Q8_HEAD}


class CacheOverflow(ValueError):
    """A key or value is too large for a float16 cache."""


class KVCache:
    """Keys and values for up to `capacity` positions, each `(kv_heads, head_dim)`.

    `dtype` is "float16", "float32" or "q8_0". The last stores int8 values with a scale for each
    32, as `quantize_q8` rounds them, and needs a `head_dim` that is a multiple of 32.

    A cache holds one sequence, so only one thread at a time may append to it.
    """

    _state: KVState

    def __init__(
        self, capacity: int, kv_heads: int, head_dim: int, dtype: DTypeLike = "float16"
    ) -> None:
        shape = (
            integer("KVCache", "capacity", capacity, 1),
            integer("KVCache", "kv_heads", kv_heads, 1),
            integer("KVCache", "head_dim", head_dim, 1, _fastq4.MAX_HEAD_DIM),
        )
        name = read_cache_dtype("KVCache", "dtype", dtype)
        check_head_dim("KVCache", name, shape[2])
        if name == "q8_0":
            shape = (*shape[:2], head_bytes(shape[2]))
        refuse_while_tracing("creating a KVCache", "create it outside and pass it in")
        self._state = KVState.empty(shape, INT8 if name == "q8_0" else np.dtype(name))

    @property
    def capacity(self) -> int:
        """The most positions that it can hold."""
        return int(self._state.keys.shape[0])

    @property
    def kv_heads(self) -> int:
        """The number of key heads, which is also the number of value heads."""
        return int(self._state.keys.shape[1])

    @property
    def head_dim(self) -> int:
        """The size of each head."""
        return head_dim_of(self._state.keys)

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """The type in which keys and values are stored: a NumPy dtype, or the string "q8_0"."""
        stored = self._state.keys.dtype
        return "q8_0" if stored == INT8 else FLOAT16 if stored == FLOAT16 else FLOAT32

    @property
    def position(self) -> int:
        """How many positions it holds. In a compiled function this is a run-time value."""
        cache = self if tracing.tracer is None else begin("KVCache.position", None).cache(self)
        position: int = cache._state.position
        return position

    def append(self, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
        """Stores keys and values of shape `(seq, kv_heads, head_dim)`.

        Returns read-only views of all keys and values so far: `(position, kv_heads, head_dim)`.
        Those of a "q8_0" cache are not arrays: pass them to `causal_attention` or `np.asarray`.
        A finite value too large for the cache's type raises ValueError, and nothing is appended.
        """
        call = begin("KVCache.append", None)
        cache = call.cache(self)
        state = cache._state
        k_rows, v_rows = call.reals("k", k), call.reals("v", v)
        for given in (k_rows, v_rows):
            if given.dtype.itemsize > FLOAT32.itemsize and given.dtype.kind == "f":
                call.check(_check_fits_float32, given)
        keys, values = read_keys_and_values(call, k_rows, v_rows)
        rows, kv_heads, head_dim = split_heads(call, "k", keys.shape)
        if (kv_heads, head_dim) != (cache.kv_heads, cache.head_dim):
            raise call.error(
                f"k has shape {keys.shape}, but the cache holds "
                f"(seq, {self.kv_heads}, {self.head_dim})"
            )
        position = _next_row(state)
        if state.start is None:  # a compiled function does this at the start of each call
            state.prepare_append(call.function, rows)
            keys, values = _copy_if_inside(state, keys), _copy_if_inside(state, values)
            position = np.array(position, INT64)

        _write_rows(call, keys, state.keys, position, _key_overflow)
        _write_rows(call, values, state.values, position, _value_overflow)
        commit_appends(call.function, [(cache, state, rows)])
        state = cache._state
        return _rows_in_use(state, state.keys), _rows_in_use(state, state.values)

    def truncate(self, n: int) -> None:
        """Keeps only the first `n` positions."""
        refuse_while_tracing("KVCache: reset and truncate", "call them between runs")
        length = integer("KVCache.truncate", "n", n, 0, self._state.length)
        self._state = self._state.advanced(length - self._state.length)

    def reset(self) -> None:
        """Empties the cache."""
        self.truncate(0)

    def __repr__(self) -> str:
        return (
            f"KVCache(capacity={self.capacity}, kv_heads={self.kv_heads}, "
            f"head_dim={self.head_dim}, dtype='{self.dtype}', position={self.position})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """These names are the stored form of a cache, and must stay readable."""
        stored = dict(vars(self))
        state = stored.pop("_state")
        if state.position != state.length:
            stored["_dropped"] = state.position - state.length
        return stored | {"_keys": state.keys, "_values": state.values, "_position": state.length}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = dict(stored)
        keys, values, length = (stored.pop(name) for name in ("_keys", "_values", "_position"))
        state = KVState.empty(keys.shape, keys.dtype).advanced(length)
        state.keys[:length], state.values[:length] = keys[:length], values[:length]
        state = state._replace(position=length + stored.pop("_dropped", 0))
        vars(self).update(stored, _state=state)


def read_cache_dtype(function: str, name: str, dtype: Any) -> str:
    """Checks a cache's type, and returns its name."""
    if isinstance(dtype, str) and dtype == "q8_0":
        return dtype
    if dtype not in ("float16", "float32", np.float16, np.float32):
        raise ValueError(
            f"{function}: {name} must be 'float16', 'float32' or 'q8_0', not {dtype!r}"
        )
    return str(np.dtype(dtype))


def check_head_dim(function: str, dtype: str, head_dim: int) -> None:
    if dtype == "q8_0" and head_dim % GROUP:
        raise ValueError(
            f"{function}: a q8_0 cache needs a head size that is a multiple of {GROUP}, "
            f"not {head_dim}; use a float16 cache"
        )


class TracedRows:
    """What `append` returns while tracing, when the number of rows in use is not known yet."""

    def __init__(self, state: KVState, array: Operand) -> None:
        self.state, self.array = state, array

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "cached keys and values cannot be traced except into causal_attention, "
            "since their length changes from call to call"
        )

    shape = property(refuse)
    __array__ = __getitem__ = __len__ = __add__ = __mul__ = __matmul__ = reshape = refuse


Append = tuple[KVCache, KVState, int]  # a cache, its state before the call, and the new rows


def commit_appends(function: str, appends: list[Append]) -> None:
    """Advances all of the caches or none. It is the last thing that a call does."""
    for cache, state, _ in appends:
        if cache._state is not state:
            raise RuntimeError(
                f"{function}: the cache was changed during this call; "
                "only one thread at a time may use a KVCache"
            )
    try:
        for cache, state, rows in appends:
            cache._state = state.advanced(rows)
    except BaseException:  # Ctrl-C
        for cache, state, _ in appends:
            cache._state = state
        raise


def read_keys_and_values(call: Call, k: Any, v: Any) -> tuple[Operand, Operand]:
    """Both as contiguous float16 if they are both float16, and otherwise as float32."""
    keys, values = call.reals("k", k), call.reals("v", v)
    if keys.shape != values.shape:
        raise call.error(f"k has shape {keys.shape}, but v has {values.shape}")
    dtype = FLOAT16 if keys.dtype == values.dtype == FLOAT16 else FLOAT32
    return call.convert(keys, dtype), call.convert(values, dtype)


def _write_rows(call: Call, rows: Operand, stored: Operand, position: Operand, fail: Fail) -> None:
    source = rows, ELEMENT_TYPES[rows.dtype], (rows.size,), (1,)
    target = stored, ELEMENT_TYPES[stored.dtype], position, stored.shape[1] * stored.shape[2]
    if stored.dtype == INT8:
        dim = head_dim_of(stored)
        call.run(Copy(call.convert(rows, FLOAT32), F32, (rows.size // dim, dim), (dim, 1), *target))
    elif (rows.dtype, stored.dtype) == (FLOAT32, FLOAT16):
        call.run_flagged(functools.partial(Copy, *source, *target), fail)
    else:
        call.run(Copy(*source, *target))


def _overflow(what: str, function: str) -> NoReturn:
    raise CacheOverflow(
        f"{function}: a {what} is larger than 65504, the most that a float16 cache can hold; "
        'use KVCache(..., dtype="float32")'
    )


_key_overflow, _value_overflow = (functools.partial(_overflow, what) for what in ("key", "value"))


def _check_fits_float32(rows: Array) -> None:
    """The conversion to float32 would make such a value infinite before any step saw it."""
    if (largest := np.abs(rows).max(initial=0, where=np.isfinite(rows))) > FLOAT32_MAX:
        raise ValueError(f"KVCache.append: {largest:g} is too large for float16 or float32")


def _next_row(state: KVState) -> Operand:
    if state.start is None:
        return state.length
    return state.start + state.length if state.length else state.start


def _copy_if_inside(state: KVState, rows: Array) -> Array:
    """After a `truncate`, new rows may be a view of the very rows that they will overwrite."""
    is_inside = np.may_share_memory(rows, state.keys) or np.may_share_memory(rows, state.values)
    return rows.copy() if is_inside else rows


def _rows_in_use(state: KVState, array: Operand) -> Any:
    if state.start is not None:
        return TracedRows(state, array)
    view = array[: state.length]
    view.flags.writeable = False  # a GPU's copy of the cache would miss a write
    return Q8Heads(view) if view.dtype == INT8 else view
