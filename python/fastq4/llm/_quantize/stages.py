"""A layer's forward pass in four stages, so that the inputs of each matrix can be seen.

It computes what `full_layer` does, for `(samples, length, width)` arrays and without a cache.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import Layer, causal_attention, dequantize, geglu, q4_matvec
from ..._core.arrays import Floats
from ..._files.mapping import release_pages
from ..._layers.composite import optional_norm
from ..._layers.positions import rotate
from .._decoder import Decoder, Ids

STAGES = (("q", "k", "v"), ("o",), ("gate", "up"), ("down",))  # matrices with the same inputs
POST_NORMS = {"o": "post_attn_norm", "down": "post_ffn_norm"}  # those that add to the residual

_BATCH = 4  # samples that are computed together


class State(NamedTuple):
    x: Floats  # the residual stream
    h: Floats  # the inputs of the stage's matrices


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
    return finish(layer, stage, state.x, project(layer, stage, state.h, precision))


def project(layer: Layer, stage: tuple[str, ...], h: Floats, precision: str) -> list[Floats]:
    outputs = [q4_matvec(getattr(layer, field), h, precision=precision) for field in stage]
    for field, y in zip(stage, outputs, strict=True):
        if (bias := getattr(layer, f"{field}_bias", None)) is not None:
            y += bias
    return outputs


def finish(layer: Layer, stage: tuple[str, ...], x: Floats, outputs: list[Floats]) -> State:
    if stage[0] == "q":
        return State(x, np.stack([_attend(layer, *each) for each in zip(*outputs, strict=True)]))
    if stage[0] == "gate":
        return State(x, geglu(outputs[0], outputs[1], layer.activation))
    x = x + optional_norm(outputs[0], getattr(layer, POST_NORMS[stage[0]]), layer.eps)
    return State(x, optional_norm(x, layer.ffn_norm, layer.eps) if stage[0] == "o" else x)


def run_layer(layer: Layer, x: Floats) -> Floats:
    state = enter(layer, x)
    for stage in STAGES:
        state = advance(layer, stage, state, "float32")
    return state.x


def split_heads(layer: Layer, q: Floats, k: Floats, v: Floats) -> list[Floats]:
    """One sample's projections as `(length, heads, dim)`."""
    return [each.reshape(len(q), -1, q.shape[1] // layer.heads) for each in (q, k, v)]


def norm_and_rope(layer: Layer, heads: Floats, norm: Any) -> Floats:
    return rotate(layer, optional_norm(heads, norm, layer.eps), 0)


def _attend(layer: Layer, q: Floats, k: Floats, v: Floats) -> Floats:
    q, k, v = split_heads(layer, q, k, v)
    q, k = norm_and_rope(layer, q, layer.q_norm), norm_and_rope(layer, k, layer.k_norm)
    y = causal_attention(q, k, v, scale=layer.attn_scale, window=layer.window)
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
