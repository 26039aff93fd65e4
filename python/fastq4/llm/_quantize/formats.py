"""Which format each matrix gets, and which it may get under a budget."""

from ..._core.fallbacks import FLOAT_FORMATS
from ..._core.formats import AFFINE_BITS, find_writable_format
from .._weights.convert import Encoding, fitting_encoding
from .gguf_output import FILE_TYPES
from .source import FloatModel, Slot

AFFINE = tuple(f"affine{bits}" for bits in AFFINE_BITS)

_SUPER_BLOCK = 256
_WITH_SUPER_BLOCKS = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_WITH_SMALL_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")


def read_format(name: object) -> str:
    format = find_writable_format("quantize", name).name
    if format not in FILE_TYPES and format not in AFFINE:
        raise ValueError(
            f"quantize: cannot write a model in {format}; choose from {', '.join(FILE_TYPES)} for "
            f"llama.cpp, or {', '.join(AFFINE)} for mlx-lm"
        )
    return format


def usual_encoding(model: FloatModel, slot: Slot, format: str) -> Encoding:
    """As in llama.cpp, the head gets at least 6 bits, since its errors reach the logits at once."""
    if slot.is_kept:
        return Encoding(slot.format)
    if slot is model.head and format not in ("q8_0", "affine8", *FLOAT_FORMATS):
        format = "affine6" if format in AFFINE else "q6_k"
    elif slot is model.embedding and format.startswith("tq"):
        format = "q4_k"
    return fitting_encoding(format, slot.cols) or Encoding(slot.format)


def possible_encodings(model: FloatModel, slot: Slot, format: str) -> list[Encoding]:
    """`format` only says whether the output is for llama.cpp or for mlx-lm."""
    if slot.is_kept:
        return [Encoding(slot.format)]
    formats = _WITH_SMALL_BLOCKS if slot.cols % _SUPER_BLOCK else _WITH_SUPER_BLOCKS
    fitting = (
        fitting_encoding(each, slot.cols) for each in (AFFINE if format in AFFINE else formats)
    )
    return list(filter(None, fitting)) or [usual_encoding(model, slot, format)]
