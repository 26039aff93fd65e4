"""The backward pass of a layer: how the loss changes with the outputs of each of its matrices."""

from typing import Any, NamedTuple

import numpy as np

from ... import Experts, Layer, dequantize, geglu, softmax
from ..._calibration.linalg import times, times_transposed
from ..._core.arrays import Floats
from ..._layers.moe import Route
from ..._layers.positions import rotate
from .stages import POST_NORMS, STAGES, State, norm_and_rope, split_heads

_NUDGE = np.float32(0.01)  # for the slope of the activation function
_SWIGLU_LIMIT = 7  # where "clamped_swiglu" clips the outputs of up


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
        route = first.inputs.route
        found[field] = through_norm(gradient, stages[last].outputs[0], post_norm, layer.eps)
        if route:
            found[field] = found[field][..., None, :] * route.weights[..., None]
        inner = _through_matrix(layer, field, route, found[field])
        if field == "down":
            found.update(zip(fields, _through_gate(layer, inner, *first.outputs), strict=True))
        else:
            samples = [
                _through_attention(layer, *x) for x in zip(inner, *first.outputs, strict=True)
            ]
            found.update(zip(fields, map(np.stack, zip(*samples, strict=True)), strict=True))
        parts = [_through_matrix(layer, each, route, found[each]) for each in fields]
        if layer.experts and route:
            parts = [part.sum(axis=-2) for part in parts]
            parts.append(_through_router(layer.experts, route, gradient, *stages[last].outputs))
        gradient = gradient + through_norm(
            sum(parts[1:], parts[0]), first.inputs.x, norm, layer.eps
        )
    return found, gradient


def _through_matrix(layer: Layer, field: str, route: Route | None, gradient: Floats) -> Floats:
    if route is None:
        return times(gradient, dequantize(getattr(layer, field)))
    stack = getattr(layer.experts, field)
    result = np.empty((*gradient.shape[:-1], stack.shape[-1]), np.float32)
    for expert in np.unique(route.chosen):
        is_chosen = route.chosen == expert
        result[is_chosen] = times(gradient[is_chosen], dequantize(stack[expert]))
    return result


def _through_router(experts: Experts, route: Route, gradient: Floats, outputs: Floats) -> Floats:
    """The part of the input's gradient that comes from the weights of the experts' `outputs`."""
    shares = np.zeros_like(route.scores) if experts.normalize else softmax(route.scores)
    np.put_along_axis(shares, route.chosen, route.weights, axis=-1)
    slopes = np.zeros_like(shares)
    np.put_along_axis(slopes, route.chosen, (outputs * gradient[..., None, :]).sum(axis=-1), -1)
    slopes -= (shares * slopes).sum(axis=-1, keepdims=True)
    return times(shares * slopes, dequantize(experts.router))


def _through_gate(layer: Layer, gradient: Floats, gate: Floats, up: Floats) -> list[Floats]:
    activation = (layer.experts or layer).activation
    if activation == "clamped_swiglu":  # it multiplies by clip(up) + 1, and the others by up
        above, below = (geglu(gate + step, up, activation) for step in (_NUDGE, -_NUDGE))
        of_up = geglu(gate, np.zeros_like(up), activation) * (np.abs(up) < _SWIGLU_LIMIT)
        return [(above - below) * gradient / (2 * _NUDGE), of_up * gradient]
    scaled = gradient * up / (2 * _NUDGE)
    above, below = (geglu(gate + step, scaled, activation) for step in (_NUDGE, -_NUDGE))
    return [above - below, geglu(gate, gradient, activation)]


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
        scores = times_transposed(q[:, head] * scale, k[:, kv]) + mask
        if layer.attn_sinks is not None:  # a sink is one more key, whose value is zero
            scores = np.insert(scores, length, np.asarray(layer.attn_sinks)[head], axis=1)
        weights = softmax(scores)[:, :length]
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
