"""Quantizes a layer's experts one by one, each on the tokens that the router sends to it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ... import Experts, QTensor, geglu, q4_matvec
from ..._core.arrays import Array, Floats
from ..._layers.moe import Route, route
from ..._tensor import stacks
from .._weights.convert import Encoding
from .inputs import Inputs
from .matrices import quantize_slot
from .source import FloatModel, Slot


def quantize_experts(
    model: FloatModel,
    experts: Experts,
    encodings: Mapping[Slot, Encoding],
    inputs: Sequence[Floats],
    token_weights: Floats,
    ridge: float,
    report: Callable[[float], None],
) -> dict[Slot, QTensor]:
    """`encodings` has the stacks of the gate, up and down, in that order.

    `inputs` are `(tokens, hidden)`, in the model quantized so far and in the float model.
    """
    gate, up, down = encodings
    done: dict[Slot, list[QTensor]] = {slot: [] for slot in encodings}
    routed = route(experts, inputs[0])

    def quantize(slots: Sequence[Slot], expert: int, xs: Sequence[Floats], weights: Floats) -> None:
        sums = Inputs(slots[0].cols, ridge)
        sums.add_with_float_inputs(xs[0] * weights, xs[1] * weights)
        for slot in slots:
            done[slot].append(quantize_slot(model, slot, encodings[slot], sums, expert))

    for expert in range(gate.experts):
        tokens, weights = choose_tokens(routed, expert, least=gate.cols)
        x, float_x = (each[tokens] for each in inputs)
        quantize((gate, up), expert, (x, float_x), weights)
        floats = [getattr(experts, field)[expert] for field in ("gate", "up")]
        h = _activations(experts, expert, [done[gate][-1], done[up][-1]], x, "fast")
        float_h = _activations(experts, expert, floats, float_x, "float32")
        quantize((down,), expert, (h, float_h), weights * token_weights[tokens])
        report(1 / gate.experts)
    return {slot: stacks.stack(done.pop(slot)) for slot in encodings}


def choose_tokens(routed: Route, expert: int, least: int) -> tuple[Array, Floats]:
    """The tokens that an expert is calibrated on, and its weight for each, as `(tokens, 1)`.

    If fewer than `least` chose it, those that came closest make up the number. Each of them gets
    the weight that it gave to the last expert that it did choose.
    """
    chosen, weights, scores = routed
    is_chosen = chosen == expert
    margins = scores[:, expert] - np.take_along_axis(scores, chosen[:, -1:], axis=1)[:, 0]
    ranks = np.where(is_chosen.any(axis=1), np.inf, margins)
    tokens = np.sort(np.argsort(-ranks, kind="stable")[: max(int(is_chosen.sum()), least)])
    own = np.where(is_chosen, weights, weights[:, -1:]).max(axis=1, keepdims=True)
    return tokens, own[tokens]


def _activations(
    experts: Experts, expert: int, matrices: Sequence[QTensor], x: Floats, precision: str
) -> Floats:
    """The inputs of one expert's down matrix. `matrices` are its gate and up."""
    gates, ups = (q4_matvec(w, x, precision=precision) for w in matrices)
    for y, bias in ((gates, experts.gate_bias), (ups, experts.up_bias)):
        if bias is not None:
            y += np.asarray(bias)[expert]
    return geglu(gates, ups, experts.activation)
