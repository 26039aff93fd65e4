"""The KV caches of a model's layers. A sliding-window layer's cache drops its oldest rows."""

from __future__ import annotations

from .. import KVCache, Layer

CHUNK = 256  # prompt tokens go through the layers this many at a time, to bound scratch memory

# Attention groups its sums by spans of this many keys, so dropping whole spans changes no bits.
_SPAN = 128
_SPARE_ROWS = 256  # kept before the window, so that a short `truncate` needs no recomputing


def new_cache(layer: Layer, context: int, dtype: str) -> KVCache:
    rows = context if layer.window is None else layer.window + _SPARE_ROWS + _SPAN + CHUNK
    head_dim = layer.q.shape[0] // layer.heads  # type: ignore[union-attr]
    return KVCache(min(rows, context), layer.kv_heads, head_dim, dtype)


def make_room(layer: Layer, cache: KVCache, rows: int) -> None:
    """Slides the layer's window if `rows` more, at most CHUNK, would not fit."""
    state = cache._state
    if layer.window is not None and state.length + rows > len(state.keys):
        unneeded = state.length - layer.window - _SPARE_ROWS
        cache._state = state.without_oldest(unneeded // _SPAN * _SPAN)


def rewind(layer: Layer, cache: KVCache, position: int) -> bool:
    """Makes the cache end at `position`. False if it lacks keys that the next token must see."""
    state = cache._state
    first_seen = max(position + 1 - layer.window, 0) if layer.window else 0
    if position == 0:
        cache._state = state._replace(length=0, position=0)
    elif state.position - state.length <= first_seen and position <= state.position:
        cache._state = state.advanced(position - state.position)
    else:
        return False
    return True
