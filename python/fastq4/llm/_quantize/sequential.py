"""Quantizes a model stage by stage, on inputs that have passed through the earlier stages.

The float model runs beside it, and gives each stage its targets.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import Experts, Layer, QTensor, rms_norm
from ..._core.arrays import Floats
from ..._tensor import stacks
from .._decoder import Ids
from .._weights.convert import Encoding
from .experts import quantize_experts
from .inputs import Inputs
from .matrices import quantize_slot
from .source import FloatModel, Slot
from .stages import (
    ATTENTION_STAGES,
    FFN_STAGES,
    POST_NORMS,
    STAGES,
    State,
    advance,
    embed,
    enter,
    flat,
    run_stages,
    token_weights,
)

_RIDGE_OF_FIRST_LAYERS = (0.15, 0.6)  # few errors have built up, so a weaker ridge is better


def quantize_in_order(
    model: FloatModel,
    encodings: Mapping[Slot, Encoding],
    samples: Ids,
    head_inputs: Inputs | None,
    report: Callable[[int, float], None],
) -> Iterator[tuple[Slot, QTensor]]:
    """Yields each matrix once it is done. `head_inputs` are for a head that is also the embedding.

    `report(layer, share)` is called after each share of a layer's work.
    """
    decoder = model.decoder
    embedding = quantize_slot(model, model.embedding, encodings[model.embedding], head_inputs)
    yield model.embedding, embedding
    floats = [State(x, x) for x in embed(decoder, samples)]
    rounded = [
        State(x, x) for x in embed(dataclasses.replace(decoder, embedding=embedding), samples)
    ]
    del embedding

    for index in range(len(model.layers)):
        report_layer = functools.partial(report, index)
        yield from _LayerJob(model, index, encodings, rounded, floats, report_layer).run()
        model.release(index)

    if not model.is_tied:
        inputs = Inputs(model.head.cols)
        for states in zip(rounded, floats, strict=True):
            inputs.add_with_float_inputs(
                *(rms_norm(s.x, decoder.norm, eps=decoder.eps) for s in states)
            )
        rounded.clear()
        floats.clear()
        yield model.head, quantize_slot(model, model.head, encodings[model.head], inputs)


class _LayerJob(NamedTuple):
    """Quantizes one layer, and moves each batch of `rounded` and `floats` through it in place."""

    model: FloatModel
    layer_index: int
    encodings: Mapping[Slot, Encoding]
    rounded: list[State]  # in the model that is quantized so far
    floats: list[State]
    report: Callable[[float], None]

    def run(self) -> Iterator[tuple[Slot, QTensor]]:
        layer = self.model.layer(self.layer_index)
        for states in (self.floats, self.rounded):
            states[:] = [enter(layer, state.x) for state in states]
        for stage in ATTENTION_STAGES if layer.experts else STAGES:
            yield from self._stage(layer, stage)
        if layer.experts:
            yield from self._experts(layer, layer.experts)

    @property
    def _ridge(self) -> float:
        index = self.layer_index
        return _RIDGE_OF_FIRST_LAYERS[index] if index < len(_RIDGE_OF_FIRST_LAYERS) else 1

    def _stage(self, layer: Layer, stage: tuple[str, ...]) -> Iterator[tuple[Slot, QTensor]]:
        own = [slot for slot in self.model.layers[self.layer_index] if slot.fields[0] in stage]
        inputs = Inputs(own[0].cols, self._ridge)
        for batch, state in enumerate(self.rounded):
            self.floats[batch] = _observe(layer, stage, state, self.floats[batch], inputs)
            self.report(1 / len(STAGES) / len(self.rounded))
        for slot in own:
            w = quantize_slot(self.model, slot, self.encodings[slot], inputs)
            yield slot, w
            layer = _with_matrix(layer, slot, w)
        del inputs
        self._advance(layer, [stage])

    def _experts(self, layer: Layer, experts: Experts) -> Iterator[tuple[Slot, QTensor]]:
        model, floats, share = self.model, self.floats, len(FFN_STAGES) / len(STAGES)
        own = {
            slot: self.encodings[slot] for slot in model.layers[self.layer_index] if slot.experts
        }
        inputs = [np.vstack([flat(state.h) for state in each]) for each in (self.rounded, floats)]
        for batch, state in enumerate(floats):
            floats[batch] = run_stages(layer, FFN_STAGES, state, "float32")
        if any(slot.is_kept for slot in own):
            done = {slot: quantize_slot(model, slot, own[slot], None) for slot in own}
            self.report(share)
        else:
            weights = np.vstack([token_weights(state.x) for state in floats])
            done = quantize_experts(
                model, experts, own, inputs, weights, self._ridge, lambda s: self.report(s * share)
            )
        yield from done.items()
        parts: dict[str, Any] = {
            slot.fields[0]: stacks.reshape(w, slot.shape).pack() for slot, w in done.items()
        }
        experts = dataclasses.replace(experts, **parts)
        self._advance(dataclasses.replace(layer, experts=experts), FFN_STAGES)

    def _advance(self, quantized: Layer, stages: Sequence[tuple[str, ...]]) -> None:
        for batch, state in enumerate(self.rounded):  # on int8 activations, as the file will run
            self.rounded[batch] = run_stages(quantized, stages, state, "fast")


def _observe(
    layer: Layer, stage: tuple[str, ...], state: State, float_state: State, inputs: Inputs
) -> State:
    """Adds one batch to `inputs`, and returns the float model's state after the stage."""
    after, field = advance(layer, stage, float_state, "float32"), stage[0]
    if field not in POST_NORMS:
        inputs.add_with_float_inputs(state.h, float_state.h)
        return after
    weights = token_weights(after.x)
    if getattr(layer, POST_NORMS[field]) is not None:
        inputs.add_with_float_inputs(flat(state.h) * weights, flat(float_state.h) * weights)
        return after
    # This matrix adds straight to the residual stream, so it can also undo the errors there.
    targets: Floats = flat(after.x - state.x)
    if (bias := getattr(layer, f"{field}_bias", None)) is not None:
        targets -= bias
    inputs.add_with_targets(flat(state.h) * weights, targets * weights)
    return after


def _with_matrix(layer: Layer, slot: Slot, w: QTensor) -> Layer:
    parts, first = {}, 0
    for field in slot.fields:
        rows = getattr(layer, field).shape[0]
        parts[field] = w[first : first + rows].pack()
        first += rows
    return dataclasses.replace(layer, **parts)  # type: ignore[arg-type]
