"""Quantizes one matrix of a model, a chunk of rows at a time."""

from ... import QTensor
from ..._calibration.layouts import LAYOUTS
from ..._calibration.rounding import recalibrate
from ..._calibration.statistics import Importance
from ..._core.arrays import Array, Floats
from ..._files.mapping import release_pages
from ..._ops.quantize import open_source, round_to_nearest
from ..._tensor import stacks
from .._weights.convert import Encoding
from .inputs import Inputs
from .source import FloatModel, Slot


def quantize_slot(
    model: FloatModel,
    slot: Slot,
    encoding: Encoding,
    known: Inputs | Importance | None,
    expert: int | None = None,
) -> QTensor:
    """`known` is what is known about the matrix's inputs. `expert` picks one matrix of a stack."""
    if slot.is_kept:
        return model.parts(slot)[0]
    floats, name = model.array(slot), slot.name
    if expert is not None:
        floats, name = floats.reshape(slot.shape)[expert], f"expert {expert} of {name}"
    try:
        w = round_to_nearest(floats, encoding.format, group_size=encoding.group_size)
    except ValueError as error:
        raise ValueError(f"{model.path}: {name} cannot be converted: {error}") from None
    if known is not None and w.format in LAYOUTS:
        read_stored = open_source(floats)[2]

        def read_rows(first: int, count: int) -> Floats:
            rows = read_stored(first, count)
            return known.corrected(rows, first) if isinstance(known, Inputs) else rows

        if isinstance(known, Inputs):
            check_finite(model, slot, known)
        recalibrate(w, read_rows, known.hessian if isinstance(known, Inputs) else known)
    release_pages(floats)
    return w


def quantize_without_text(
    model: FloatModel, slot: Slot, encoding: Encoding, squares: Array | None
) -> QTensor:
    """`squares` are from an importance matrix, with a row for each expert or else one row."""

    def quantize(expert: int | None) -> QTensor:
        known = None if squares is None else Importance(squares[expert or 0])
        return quantize_slot(model, slot, encoding, known, expert)

    if slot.is_kept or not slot.experts:
        return quantize(None)
    return stacks.stack([quantize(expert) for expert in range(slot.experts)])


def check_finite(model: FloatModel, slot: Slot, inputs: Inputs) -> None:
    if not inputs.is_finite():
        raise ValueError(
            f"{model.path}: the activations at {slot.name} hold NaN or overflow float32, "
            "so the weights up to there are damaged"
        )
