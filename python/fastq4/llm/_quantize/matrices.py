"""Quantizes one matrix of a model, a chunk of rows at a time."""

from ... import QTensor
from ..._calibration.layouts import LAYOUTS
from ..._calibration.rounding import recalibrate
from ..._calibration.statistics import Importance
from ..._core.arrays import Floats
from ..._files.mapping import release_pages
from ..._ops.quantize import open_source, round_to_nearest
from .._weights.convert import Encoding
from .inputs import Inputs
from .source import FloatModel, Slot


def quantize_slot(
    model: FloatModel, slot: Slot, encoding: Encoding, known: Inputs | Importance | None
) -> QTensor:
    """`known` is what is known about the matrix's inputs."""
    floats = model.array(slot)
    try:
        w = round_to_nearest(floats, encoding.format, group_size=encoding.group_size)
    except ValueError as error:
        raise ValueError(f"{model.path}: {slot.name} cannot be converted: {error}") from None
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


def check_finite(model: FloatModel, slot: Slot, inputs: Inputs) -> None:
    if not inputs.is_finite():
        raise ValueError(
            f"{model.path}: the activations at {slot.name} hold NaN or overflow float32, "
            "so the weights up to there are damaged"
        )
