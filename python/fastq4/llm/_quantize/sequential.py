"""Quantizes a model stage by stage, on inputs that have passed through the earlier stages.

The float model runs beside it, and gives each stage its targets.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from ... import Layer, QTensor, rms_norm
from ..._core.arrays import Floats
from .._decoder import Ids
from .._weights.convert import Encoding
from .inputs import Inputs
from .matrices import quantize_slot
from .source import FloatModel, Slot
from .stages import POST_NORMS, STAGES, State, advance, embed, enter, flat, token_weights

_NOISE_OF_FIRST_LAYERS = (0.15, 0.6)  # few errors have built up, so a weaker ridge is better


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

    for index, (layer, slots) in enumerate(zip(decoder.layers, model.layers, strict=True)):
        noise = _NOISE_OF_FIRST_LAYERS[index] if index < len(_NOISE_OF_FIRST_LAYERS) else 1
        for states in (floats, rounded):
            states[:] = [enter(layer, state.x) for state in states]
        for stage in STAGES:
            own = [slot for slot in slots if slot.fields[0] in stage]
            inputs = Inputs(own[0].cols, noise)
            for batch, state in enumerate(rounded):
                floats[batch] = _observe(layer, stage, state, floats[batch], inputs)
                report(index, 1 / len(STAGES) / len(rounded))
            done = layer
            for slot in own:
                w = quantize_slot(model, slot, encodings[slot], inputs)
                yield slot, w
                done = _with_matrix(done, slot, w)
            del inputs
            for batch, state in enumerate(rounded):  # on int8 activations, as the file will run
                rounded[batch] = advance(done, stage, state, "fast")
        model.release(index)

    if not model.is_tied:
        inputs = Inputs(model.head.cols)
        for pair in zip(rounded, floats, strict=True):
            inputs.add_with_float_inputs(
                *(rms_norm(s.x, decoder.norm, eps=decoder.eps) for s in pair)
            )
        del rounded, floats
        yield model.head, quantize_slot(model, model.head, encodings[model.head], inputs)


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
