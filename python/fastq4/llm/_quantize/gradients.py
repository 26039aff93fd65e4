"""The backward pass of a layer: how the loss changes with the outputs of each of its matrices."""

from typing import Any, NamedTuple

import numpy as np

from ... import Layer, dequantize, geglu, softmax
from ..._calibration.linalg import times, times_transposed
from ..._core.arrays import Floats
from ..._layers.positions import rotate
from .stages import POST_NORMS, STAGES, State, norm_and_rope, split_heads

_NUDGE = np.float32(0.01)  # for the slope of the activation function


class Recorded(NamedTuple):
    """One stage of a forward pass."""

    inputs: State
    outputs: list[Floats]  # of its matrices


def through_norm(gradient: Floats, x: Floats, weight: Any, eps: float) -> Floats:
    """From the gradient of `rms_norm(x, weight)` to that of `x`."""
    if weight is None:
        return gradient
    gradient = gradient * weight
    inverse = 1 / ((x * x).mean(axis=-1, keepdims=True) + np.float32(max(eps, 1e-30)))
    along = (gradient * x).mean(axis=-1, keepdims=True) * inverse
    return (gradient - x * along) * np.sqrt(inverse)


def through_layer(
    layer: Layer, stages: list[Recorded], gradient: Floats
) -> tuple[dict[str, Floats], Floats]:
    """From the gradient of a layer's output to those of each matrix's output, and of its input."""
    found: dict[str, Floats] = {}
    for last, norm in ((3, layer.ffn_norm), (1, layer.attn_norm)):
        field, fields = STAGES[last][0], STAGES[last - 1]
        post_norm, first = getattr(layer, POST_NORMS[field]), stages[last - 1]
        found[field] = through_norm(gradient, stages[last].outputs[0], post_norm, layer.eps)
        inner = times(found[field], dequantize(getattr(layer, field)))
        if field == "down":
            found.update(zip(fields, _through_gate(layer, inner, *first.outputs), strict=True))
        else:
            samples = [
                _through_attention(layer, *x) for x in zip(inner, *first.outputs, strict=True)
            ]
            found.update(zip(fields, map(np.stack, zip(*samples, strict=True)), strict=True))
        parts = [times(found[each], dequantize(getattr(layer, each))) for each in fields]
        gradient = gradient + through_norm(
            sum(parts[1:], parts[0]), first.inputs.x, norm, layer.eps
        )
    return found, gradient


def _through_gate(layer: Layer, gradient: Floats, gate: Floats, up: Floats) -> list[Floats]:
    scaled = gradient * up / (2 * _NUDGE)
    above, below = (geglu(gate + step, scaled, layer.activation) for step in (_NUDGE, -_NUDGE))
    return [above - below, geglu(gate, gradient, layer.activation)]


def _through_attention(layer: Layer, gradient: Floats, *projections: Floats) -> list[Floats]:
    """For one sample. Returns the gradients of its Q, K and V projections."""
    raw_q, raw_k, v = split_heads(layer, *projections)
    q, k = norm_and_rope(layer, raw_q, layer.q_norm), norm_and_rope(layer, raw_k, layer.k_norm)
    length, _, dim = q.shape
    scale = np.float32(dim**-0.5 if layer.attn_scale is None else layer.attn_scale)
    age = np.subtract.outer(np.arange(length), np.arange(length))
    mask = np.where((age >= 0) & (age < (layer.window or length)), 0, -np.inf).astype(np.float32)

    dy, dq, dk, dv = gradient.reshape(q.shape), np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    for head in range(layer.heads):
        kv = head * layer.kv_heads // layer.heads
        weights = softmax(times_transposed(q[:, head] * scale, k[:, kv]) + mask)
        scores = weights * times_transposed(dy[:, head] * scale, v[:, kv])
        scores -= weights * scores.sum(axis=1, keepdims=True)
        dq[:, head] = times(scores, k[:, kv])
        dk[:, kv] += times(q[:, head].T, scores).T
        dv[:, kv] += times(dy[:, head].T, weights).T
    dq = through_norm(_rotate_back(layer, dq), raw_q, layer.q_norm, layer.eps)
    dk = through_norm(_rotate_back(layer, dk), raw_k, layer.k_norm, layer.eps)
    return [each.reshape(length, -1) for each in (dq, dk, dv)]


def _rotate_back(layer: Layer, heads: Floats) -> Floats:
    """Mirroring each pair before and after a rotation reverses it."""
    signs = np.ones(heads.shape[-1], np.float32)
    dim = len(signs) if layer.rope_dim is None else layer.rope_dim
    signs[np.s_[dim // 2 : dim] if layer.rope_style == "half" else np.s_[1:dim:2]] = -1
    return rotate(layer, heads * signs, 0) * signs
