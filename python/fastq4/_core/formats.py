"""The table of weight formats, read from the native code (see csrc/formats/formats.def)."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from . import _fastq4
from .primitives import BF16, F16, F32

GROUP_SIZES = (32, 64, 128)  # of the formats with Scaling.GROUP
DEFAULT_GROUP_SIZE = 64
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
TRAILER_BYTES = 32  # in GGUF, these follow the codes of an i2_s tensor and start with its scale


class Scaling(IntEnum):
    """Where a format keeps its scales."""

    NONE = 0  # dense floats
    BLOCK = 1  # inside each block
    GROUP = 2  # in a separate array of scales, and perhaps one of biases
    TENSOR = 3  # one for the whole tensor


class Format(NamedTuple):
    """One row of the table."""

    code: int  # the native code's `fq_format_id`
    name: str
    scaling: Scaling
    block_weights: int
    block_bytes: int
    ggml_type: int | None  # the type id in GGUF files
    has_encoder: bool
    has_biases: bool  # in a separate array
    has_factors: bool  # a matrix's `scales` may hold a float32 (scale, divisor) for each row
    has_int8_kernels: bool

    def row_bytes(self, cols: int) -> int:
        return cols // self.block_weights * self.block_bytes


BY_CODE = [
    Format(code, name, Scaling(scaling), weights, size, type_id if type_id >= 0 else None, *flags)
    for code, (name, scaling, weights, size, type_id, *flags) in enumerate(_fastq4.formats())
]
_BY_NAME = {format.name: format for format in BY_CODE}
_FLOAT64 = _BY_NAME.pop("f64")  # for plain float64 arrays; no QTensor has this format

# NumPy has no bfloat16, so bfloat16 tensors that arrive through DLPack are given this dtype.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])

# The keys are the results of `type_letter`. Scales of dtype uint16 ("H") are bfloat16 bit patterns.
DENSE_FORMATS = {"f": _BY_NAME["f32"], "e": _BY_NAME["f16"], "E": _BY_NAME["bf16"], "d": _FLOAT64}
SCALE_TYPES = {"f": F32, "e": F16, "E": BF16, "H": BF16}


def formats(*, readable: bool = False) -> tuple[str, ...]:
    """The names of the weight formats that `quantize` can write, such as `"q4_0"`.

    With `readable=True`, also those that can only be loaded and multiplied.
    """
    return tuple(name for name, format in _BY_NAME.items() if readable or format.has_encoder)


def find_format(function: str, name: object) -> Format:
    """Looks a format up by name, in any letter case. Errors start with `function`."""
    if not isinstance(name, str):
        raise TypeError(f"{function}: format must be a string, not {type(name).__name__}")
    if name.lower() not in _BY_NAME:
        raise ValueError(f"{function}: unknown format {name!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[name.lower()]


def find_writable_format(function: str, name: object) -> Format:
    """Like `find_format`, but refuses a format that has no encoder."""
    format = find_format(function, name)
    if not format.has_encoder:
        raise ValueError(
            f"{function}: {format.name} can be read, but not written; "
            f"choose from {', '.join(formats())}"
        )
    return format


def check_columns(function: str, format: Format, cols: int, multiple: int) -> None:
    """Raises unless `cols` is a multiple of `multiple`, and lists the formats that would fit."""
    if cols % multiple == 0:
        return
    fitting = [
        other.name + (" with group_size=32" if other.scaling is Scaling.GROUP else "")
        for other in _BY_NAME.values()
        if cols % other.block_weights == 0 and other.has_encoder
    ]
    raise ValueError(
        f"{function}: {format.name} needs a multiple of {multiple} columns, but there are {cols}; "
        f"these formats would fit: {', '.join(fitting)}"
    )


def type_letter(dtype: np.dtype[Any]) -> str:
    """NumPy's character code for the dtype. bfloat16 is "E", as in the ml_dtypes package."""
    return "E" if dtype == BFLOAT16_BITS else dtype.char


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or type_letter(dtype) == "E"
