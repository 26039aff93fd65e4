"""A layer's forward pass in four stages, so that the inputs of each matrix can be seen.

It computes what `full_layer` does, for `(samples, length, width)` arrays and without a cache.
The activations inside experts are `(samples, length, top_k, width)`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import Layer, causal_attention, dequantize, geglu, q4_matvec
from ..._core.arrays import Floats
from ..._files.mapping import release_pages
from ..._layers.composite import optional_norm
from ..._layers.moe import Route, route
from ..._layers.positions import rotate
from .._decoder import Decoder, Ids

STAGES = (("q", "k", "v"), ("o",), ("gate", "up"), ("down",))  # matrices with the same inputs
ATTENTION_STAGES, FFN_STAGES = STAGES[:2], STAGES[2:]
POST_NORMS = {"o": "post_attn_norm", "down": "post_ffn_norm"}  # those that add to the residual

_BATCH = 4  # samples that are computed together


class State(NamedTuple):
    x: Floats  # the residual stream
    h: Floats  # the inputs of the stage's matrices
    route: Route | None = None  # if those matrices are experts


def embed(decoder: Decoder, samples: Ids) -> list[Floats]:
    """The first layer's input, in batches of samples."""
    batches = np.split(samples, range(_BATCH, len(samples), _BATCH))
    xs = [dequantize(decoder.embedding, ids, scale=decoder.embedding_scale) for ids in batches]
    release_pages(decoder.embedding)
    return xs


def enter(layer: Layer, x: Floats) -> State:
    return State(x, optional_norm(x, layer.attn_norm, layer.eps))


def advance(layer: Layer, stage: tuple[str, ...], state: State, precision: str) -> State:
    """Applies a stage's matrices, and whatever follows them until the next stage."""
    return finish(layer, stage, state, project(layer, stage, state, precision))


def project(layer: Layer, stage: tuple[str, ...], state: State, precision: str) -> list[Floats]:
    owner, chosen = (layer.experts, state.route.chosen) if state.route else (layer, None)
    h = state.h[..., None, :] if state.route and stage[0] == "gate" else state.h
    outputs = [q4_matvec(getattr(owner, f), h, experts=chosen, precision=precision) for f in stage]
    for field, y in zip(stage, outputs, strict=True):
        if (bias := getattr(owner, f"{field}_bias", None)) is not None:
            y += bias if chosen is None else bias[chosen]
    return outputs


def finish(layer: Layer, stage: tuple[str, ...], state: State, outputs: list[Floats]) -> State:
    x, y = state.x, outputs[0]
    if stage[0] == "q":
        return State(x, np.stack([_attend(layer, *each) for each in zip(*outputs, strict=True)]))
    if stage[0] == "gate":
        return State(x, geglu(y, outputs[1], (layer.experts or layer).activation), state.route)
    if state.route:
        y = (y * state.route.weights[..., None]).sum(axis=-2)
    x = x + optional_norm(y, getattr(layer, POST_NORMS[stage[0]]), layer.eps)
    if stage[0] == "down":
        return State(x, x)
    h = optional_norm(x, layer.ffn_norm, layer.eps)
    return State(x, h, route(layer.experts, h) if layer.experts else None)


def run_layer(layer: Layer, x: Floats) -> Floats:
    return run_stages(layer, STAGES, enter(layer, x), "float32").x


def run_stages(
    layer: Layer, stages: Sequence[tuple[str, ...]], state: State, precision: str
) -> State:
    for stage in stages:
        state = advance(layer, stage, state, precision)
    return state


def split_heads(layer: Layer, q: Floats, k: Floats, v: Floats) -> list[Floats]:
    """One sample's projections as `(length, heads, dim)`."""
    return [each.reshape(len(q), -1, q.shape[1] // layer.heads) for each in (q, k, v)]


def norm_and_rope(layer: Layer, heads: Floats, norm: Any) -> Floats:
    return rotate(layer, optional_norm(heads, norm, layer.eps), 0)


def _attend(layer: Layer, q: Floats, k: Floats, v: Floats) -> Floats:
    q, k, v = split_heads(layer, q, k, v)
    q, k = norm_and_rope(layer, q, layer.q_norm), norm_and_rope(layer, k, layer.k_norm)
    y = causal_attention(
        q, k, v, scale=layer.attn_scale, window=layer.window, sinks=layer.attn_sinks
    )
    return y.reshape(len(y), -1)


def flat(x: Floats) -> Floats:
    """`(tokens, width)`"""
    return x.reshape(-1, x.shape[-1])


def token_weights(x: Floats) -> Floats:
    """The factor for each token's errors in the residual stream `x`, as `(tokens, 1)`.

    Every later layer normalizes the stream, so an error counts in proportion to 1 / |x|. Without
    this, the huge activations of a sample's first token would outweigh all the others.
    """
    squares = np.einsum("ij,ij->i", flat(x), flat(x))[:, None]
    return 1 / np.sqrt(squares + np.float32(0.1 * np.median(squares) + 1e-20))
