"""Which format each matrix gets, and which it may get under a budget."""

from ..._core.fallbacks import FLOAT_FORMATS
from ..._core.formats import AFFINE_BITS
from ..._files.errors import printable
from .._weights.convert import Encoding, fitting_encoding
from .gguf_output import FILE_TYPES
from .source import FloatModel, Slot

AFFINE = tuple(f"affine{bits}" for bits in AFFINE_BITS)

_SUPER_BLOCK = 256
_WITH_SUPER_BLOCKS = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_WITH_SMALL_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")


def read_format(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"quantize: format must be a string, not {type(name).__name__}")
    if (format := name.lower()) in FILE_TYPES or format in AFFINE:
        return format
    if format.endswith(("_k_s", "_k_m", "_k_l", "_k_xl")) and format[:4] in FILE_TYPES:
        raise ValueError(
            f"quantize: {name} names a mix of formats. Use {format[:4]} for one format, "
            "or give bits for a mix that is chosen by measurement"
        )
    raise ValueError(
        f"quantize: cannot write a model in {printable(name)}; choose from "
        f"{', '.join(FILE_TYPES)} for llama.cpp, or {', '.join(AFFINE)} for mlx-lm"
    )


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
