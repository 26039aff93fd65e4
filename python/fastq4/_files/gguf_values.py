"""GGUF metadata values: Python objects that remember their GGUF type, and their binary encoding.

Pickles store the names and attributes of `TypedInt`, `TypedFloat` and `Strings`, so do not
rename them.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._core.arrays import Array
from .._core.checks import FLOAT32_MAX
from .errors import quoted

U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)

NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    U8: np.dtype("<u1"),
    I8: np.dtype("<i1"),
    U16: np.dtype("<u2"),
    I16: np.dtype("<i2"),
    U32: np.dtype("<u4"),
    I32: np.dtype("<i4"),
    F32: np.dtype("<f4"),
    BOOL: np.dtype(bool),
    U64: np.dtype("<u8"),
    I64: np.dtype("<i8"),
    F64: np.dtype("<f8"),
}
_BY_DTYPE_NAME = {dtype.name: code for code, dtype in NUMBER_TYPES.items()}
LENGTH = struct.Struct("<Q")


class TypedInt(int):
    """An int that remembers its GGUF type. A plain int would be saved as uint32."""

    gguf_type: int


class TypedFloat(float):
    """A float that was stored as float64. A plain float would be saved as float32."""

    gguf_type = F64


def python_number(value: int | float, code: int) -> int | float:
    if code in (U32, F32, BOOL):
        return value
    if code == F64:
        return TypedFloat(value)
    typed = TypedInt(value)
    typed.gguf_type = code
    return typed


def decode_text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")  # some vocabularies hold invalid UTF-8


def encode_text(text: str) -> bytes:
    raw = text.encode(errors="surrogateescape")
    return LENGTH.pack(len(raw)) + raw


class Strings(Sequence[str]):
    """A GGUF array of strings. It is decoded on first use, because a vocabulary is large."""

    def __init__(self, encoded: Array, count: int) -> None:
        self._encoded, self._count = encoded, count
        self._decoded: list[str] | None = None

    def _decode(self) -> Iterator[str]:
        raw, end = self._encoded.tobytes(), 0
        for _ in range(self._count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(raw, end)[0]
            yield decode_text(raw[start:end])

    @property
    def _items(self) -> list[str]:
        # Not a cached_property: before Python 3.12 that takes a lock, which can deadlock a child
        # process that is forked while another thread is decoding.
        if self._decoded is None:
            self._decoded = list(self._decode())
        return self._decoded

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Strings | list | tuple):
            return NotImplemented
        return self._items == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Strings, (self._encoded, self._count)  # without the decoded copy

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


def encode_value(value: object) -> bytes:
    """Encodes the type code and the value. Raises TypeError or ValueError if GGUF cannot."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_text(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return encode_value(value[()])
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, bytes | bytearray):
        code, encoded = _encode_items(value)
        return struct.pack("<IIQ", ARRAY, code, len(value)) + encoded
    code = _number_type([value], (U32, I32, I64, U64))  # llama.cpp reads counts as uint32
    return struct.pack("<I", code) + np.array(value, NUMBER_TYPES[code]).tobytes()


def _encode_items(items: Sequence[Any] | Array) -> tuple[int, bytes]:
    if isinstance(items, Strings):
        return STRING, items._encoded.tobytes()
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in "OUT":
        code = _dtype_code(items.dtype)
    elif all(isinstance(item, str) for item in items):
        return STRING, b"".join(map(encode_text, items))
    elif any(isinstance(item, str) for item in items):
        raise TypeError("it mixes strings with other values, and a GGUF array has one type")
    elif any(isinstance(item, list | tuple | np.ndarray | Strings) for item in items):
        raise ValueError("llama.cpp cannot read an array of arrays")
    else:
        code = _number_type(list(items), (I32, I64, U64))  # llama.cpp reads token types as int32
    return code, np.asarray(items, NUMBER_TYPES[code]).tobytes()


def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _BY_DTYPE_NAME:
        raise TypeError(f"GGUF metadata has no {dtype} type")
    return _BY_DTYPE_NAME[dtype.name]


def _declared_type(number: object) -> int | None:
    """Returns the GGUF type that a number carries, or None for a plain int or float."""
    if isinstance(number, TypedInt | TypedFloat):
        return number.gguf_type
    if isinstance(number, np.generic):
        return _dtype_code(number.dtype)
    if not isinstance(number, int | float):
        raise TypeError(f"GGUF metadata has no {type(number).__name__} type")
    return BOOL if isinstance(number, bool) else None


def _number_type(numbers: list[Any], integer_types: tuple[int, ...]) -> int:
    """Returns the GGUF type for `numbers`: the one that they all carry, if there is one.

    Otherwise floats are float32 unless that would overflow, and integers get the first of
    `integer_types` that holds them all.
    """
    declared, *others = set(map(_declared_type, numbers))
    if declared is not None and not others:
        return declared
    if BOOL in (declared, *others):
        raise TypeError("it mixes bools with numbers, and a GGUF array has one type")
    if any(isinstance(number, float | np.floating) for number in numbers):
        sizes = (abs(float(number)) for number in numbers)
        return F64 if any(FLOAT32_MAX < size < math.inf for size in sizes) else F32
    lowest, highest = min(map(int, numbers)), max(map(int, numbers))
    for code in integer_types:
        bounds = np.iinfo(NUMBER_TYPES[code])
        if bounds.min <= lowest and highest <= bounds.max:
            return code
    raise ValueError(f"no 64-bit integer type holds {quoted(numbers)}")
