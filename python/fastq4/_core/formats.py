"""The table of weight formats, as the native code defines them."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from . import _fastq4
from .primitives import BF16, F16, F32

GROUP_SIZES = (32, 64, 128)
TRAILER_BYTES = 32  # after a tensor that has one scale


class Scaling(IntEnum):
    """Where a format keeps its scales."""

    NONE = 0
    BLOCK = 1
    GROUP = 2
    TENSOR = 3


class Format(NamedTuple):
    code: int
    name: str
    scaling: Scaling
    block_weights: int
    block_bytes: int

    def row_bytes(self, cols: int) -> int:
        return cols // self.block_weights * self.block_bytes


BY_CODE = [
    Format(code, name, Scaling(scaling), *block)
    for code, (name, scaling, *block) in enumerate(_fastq4.formats())
]
_BY_NAME = {format.name: format for format in BY_CODE}
_FLOAT64 = _BY_NAME.pop("f64")  # plain arrays only

# NumPy has no bfloat16 of its own, so a DLPack tensor's gets this stand-in.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])

# By `type_letter`. "E" is bfloat16, and among scales "H" (uint16) stands for its bits.
DENSE_FORMATS = {"f": _BY_NAME["f32"], "e": _BY_NAME["f16"], "E": _BY_NAME["bf16"], "d": _FLOAT64}
SCALE_TYPES = {"f": F32, "e": F16, "E": BF16, "H": BF16}


def formats() -> tuple[str, ...]:
    """The names of the weight formats."""
    return tuple(_BY_NAME)


def find_format(function: str, name: object) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"{function}: format must be a string, not {type(name).__name__}")
    if name.lower() not in _BY_NAME:
        raise ValueError(f"{function}: unknown format {name!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[name.lower()]


def check_columns(function: str, format: Format, cols: int, multiple: int) -> None:
    if cols % multiple == 0:
        return
    fitting = [
        other.name + (" with group_size=32" if other.scaling is Scaling.GROUP else "")
        for other in _BY_NAME.values()
        if cols % other.block_weights == 0
    ]
    raise ValueError(
        f"{function}: {format.name} needs a multiple of {multiple} columns, but there are {cols}; "
        f"these formats would fit: {', '.join(fitting)}"
    )


def type_letter(dtype: np.dtype[Any]) -> str:
    return "E" if dtype == BFLOAT16_BITS else dtype.char


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or type_letter(dtype) == "E"
