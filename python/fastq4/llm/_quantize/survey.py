"""Measures how much divergence each matrix would cause in each format.

An error d in a matrix's outputs adds about (g . d)^2 / 2 to the KL divergence, where g is the
gradient of the log-likelihood of a token drawn from the model's own prediction. One backward pass
gives g for every matrix. d comes from quantizing some of the matrix's rows in each format.
The experts of a stack must share a format, so they are measured together, with one Hessian.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ... import dequantize, rms_norm, softmax
from ..._calibration.linalg import times, times_transposed
from ..._calibration.quantize import calibrated
from ..._calibration.statistics import Statistics
from ..._core.arrays import FLOAT32, Array, Floats, clean
from .._decoder import Ids
from .._weights.convert import Encoding, slices_of_rows
from .gradients import Recorded, through_layer, through_norm
from .inputs import Inputs
from .matrices import check_finite, quantize_slot
from .source import FloatModel, Slot
from .stages import (
    POST_NORMS,
    STAGES,
    State,
    advance,
    embed,
    enter,
    finish,
    flat,
    project,
    run_layer,
    token_weights,
)

SAMPLES = 16  # half give the Hessians, and the others the gradients and errors
TIED_SAMPLES = 8  # for the inputs of a head that is also the embedding, and so is quantized first

_ROWS, _EMBEDDING_ROWS = 24, 256  # that are quantized on trial
_TIED_DAMPING = 0.1  # errors that suit the head must stay small, since they also enter the layers
_HEAD_TOKENS = 128  # whose logits are in memory together

Costs = dict[Slot, dict[Encoding, float]]
ChooseStatistics = Callable[[Slot, Inputs], Statistics | None]


def head_inputs(model: FloatModel, samples: Ids, report: Callable[[float], None]) -> Inputs:
    """The head's inputs in the float model. `report` gets each share of the work."""
    xs = embed(model.decoder, samples)
    for index in range(len(model.layers)):
        xs = [run_layer(model.layer(index), x) for x in xs]
        model.release(index)
        report(1 / len(model.layers))
    return _head_inputs(model, xs)


def _head_inputs(model: FloatModel, xs: Sequence[Floats]) -> Inputs:
    decoder, cols = model.decoder, model.head.cols
    inputs = Inputs(cols, damping=_TIED_DAMPING) if model.is_tied else Inputs(cols)
    for x in xs:
        inputs.add(rms_norm(x, decoder.norm, eps=decoder.eps))
    return inputs


class Survey(NamedTuple):
    """`statistics` says what a matrix's trial rows are quantized with, given its inputs."""

    model: FloatModel
    choices: Mapping[Slot, Sequence[Encoding]]
    statistics: ChooseStatistics
    rng: np.random.Generator

    def run(self, samples: Ids, report: Callable[[float], None]) -> tuple[Costs, Inputs]:
        """Returns the KL divergence for each token of each choice, and the head's inputs."""
        model, decoder = self.model, self.model.decoder
        fitted, tested = np.array_split(samples, 2) if len(samples) > 1 else (samples, samples)
        starts = [[np.concatenate(embed(decoder, each)) for each in (fitted, tested)]]
        for index in range(len(model.layers)):
            starts.append([run_layer(model.layer(index), x) for x in starts[-1]])
            model.release(index)
            report(0.3 / len(model.layers))

        costs: Costs = {slot: dict.fromkeys(each, 0.0) for slot, each in self.choices.items()}
        ends = starts.pop()
        inputs = _head_inputs(model, ends[:1])
        gradient, errors = self._head(inputs, ends[1], costs)
        for index in reversed(range(len(model.layers))):
            gradient = self._layer(index, starts.pop(), gradient, costs)
            model.release(index)
            report(0.7 / len(model.layers))
        if not model.is_tied:
            errors = self._errors(model.embedding, None)
        squares = np.square(dequantize(decoder.embedding, tested.ravel())).mean(axis=1)
        weights = np.square(flat(gradient) * decoder.embedding_scale) * squares[:, None]
        for encoding, error in errors.items():
            total = (weights.mean(axis=0) * np.square(error).sum(axis=0)).sum()
            costs[model.embedding][encoding] += float(total) / 2
        return costs, inputs

    def _head(
        self, inputs: Inputs, x: Floats, costs: Costs
    ) -> tuple[Floats, dict[Encoding, Floats]]:
        """Returns the gradient of the last layer's output, and the head's `_errors`."""
        decoder, slot = self.model.decoder, self.model.head
        errors = self._errors(slot, inputs)
        h, squares = flat(rms_norm(x, decoder.norm, eps=decoder.eps)), self._row_squares(slot)
        gradient, weights = np.empty_like(h), np.empty(len(h), np.float32)
        for first in range(0, len(h), _HEAD_TOKENS):
            part = slice(first, first + _HEAD_TOKENS)
            slopes = softmax(decoder.cap(times_transposed(h[part], decoder.head)))
            below = slopes.cumsum(axis=1) < self.rng.random((len(slopes), 1), np.float32)
            slopes[np.arange(len(slopes)), np.minimum(below.sum(axis=1), slot.rows - 1)] -= 1
            gradient[part] = times(slopes, decoder.head)
            weights[part] = times(slopes * slopes, squares[:, None])[:, 0]
        _add_costs(costs[slot], errors, h, weights)
        return through_norm(gradient.reshape(x.shape), x, decoder.norm, decoder.eps), errors

    def _layer(self, index: int, xs: Sequence[Floats], gradient: Floats, costs: Costs) -> Floats:
        layer, slots = self.model.layer(index), self.model.layers[index]
        fitted, tested = (enter(layer, x) for x in xs)
        stages, errors = [], {}
        for stage in STAGES:
            stages.append(Recorded(tested, project(layer, stage, tested, "float32")))
            tested = finish(layer, stage, tested, stages[-1].outputs)
            h, route = flat(fitted.h), fitted.route
            fitted = advance(layer, stage, fitted, "float32")
            if stage[0] in POST_NORMS:
                weights = token_weights(fitted.x)
                h = h * ((weights * flat(route.weights)).reshape(-1, 1) if route else weights)
            inputs = Inputs(h.shape[1])
            inputs.add(h)
            for slot in slots:
                if slot.fields[0] in stage and not slot.is_kept:
                    errors[slot] = (stages[-1].inputs, self._errors(slot, inputs))

        slopes, gradient = through_layer(layer, stages, gradient)
        for slot, (state, each) in errors.items():
            slope = np.hstack([flat(slopes[field]) for field in slot.fields])
            _add_costs(costs[slot], each, flat(state.h), self._weights(slot, state, slope * slope))
        return gradient

    def _weights(self, slot: Slot, state: State, squared_slopes: Floats) -> Floats:
        """What the errors cost for each input in `state.h`."""
        squares = self._row_squares(slot)
        if state.route is None:
            return times(squared_slopes, squares[:, None])[:, 0]
        of_chosen = squares.reshape(slot.experts, -1)[state.route.chosen.ravel()]
        inputs, tokens = len(flat(state.h)), len(flat(state.x))  # down has top_k for each token
        return (squared_slopes * of_chosen).reshape(inputs, -1).sum(axis=1) * (inputs // tokens)

    def _errors(self, slot: Slot, inputs: Inputs | None) -> dict[Encoding, Floats]:
        """The errors of some rows, for weights whose mean squares add up to 1 over those rows."""
        if inputs is not None:
            if not inputs.is_finite():  # if the fault is in this matrix, that says more
                quantize_slot(self.model, slot, self.choices[slot][0], None)
            check_finite(self.model, slot, inputs)
        count = min(_EMBEDDING_ROWS if slot.layer is None else _ROWS, slot.rows)
        rows: Array = self.model.array(slot)[self.rng.choice(slot.rows, count, replace=False)]
        exact = clean(rows, FLOAT32)
        statistics = None if inputs is None else self.statistics(slot, inputs)
        norm = np.sqrt(np.square(exact).mean(axis=1).sum()) or np.float32(1)
        return {
            encoding: (dequantize(calibrated(rows, *encoding, statistics)) - exact) / norm
            for encoding in self.choices[slot]
        }

    def _row_squares(self, slot: Slot) -> Floats:
        """A row's errors are in proportion to its weights."""
        chunks = (chunk for part in self.model.parts(slot) for _, chunk in slices_of_rows(part))
        return np.concatenate([np.square(dequantize(chunk)).mean(axis=1) for chunk in chunks])


def _add_costs(
    costs: dict[Encoding, float], errors: Mapping[Encoding, Floats], h: Floats, weights: Floats
) -> None:
    """`h` are the inputs, and `weights` the squared gradients, summed over rows for each token."""
    for encoding, error in errors.items():
        squares = np.square(times_transposed(h, error)).sum(axis=1)
        costs[encoding] += float((weights * squares).mean()) / 2
