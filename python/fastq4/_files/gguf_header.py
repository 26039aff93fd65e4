"""Parses a GGUF header, checking every count and length before it is used.

"GGUF", version u32, tensor count u64, key count u64
for each key:     name, value type u32, value
for each tensor:  name, dimension count u32, dimensions u64 (columns first), type u32, offset u64
"""

import struct
from typing import Any, NamedTuple

from .._core.arrays import Array, Shape
from . import limits
from .checkpoint import check_dimensions, count_elements
from .errors import quoted
from .file import File
from .gguf_values import (
    ARRAY,
    BOOL,
    LENGTH,
    NUMBER_TYPES,
    STRING,
    Strings,
    decode_text,
    python_number,
)

ALIGNMENT_KEY, DEFAULT_ALIGNMENT = "general.alignment", 32
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
_SCAN_BYTES = 1 << 20  # read at a time while looking for the end of an array of strings


class TensorInfo(NamedTuple):
    shape: Shape
    elements: int
    type_id: int
    offset: int  # relative to the data section, which starts at the next aligned byte


class Header(NamedTuple):
    metadata: dict[str, Any]
    infos: dict[str, TensorInfo]
    size: int


def read_header(file: File) -> Header:
    return _Parser(file).header()


class _Parser:
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self.subject = "the header"  # names the part being parsed in error messages
        self.values = self.strings = 0

    def header(self) -> Header:
        _, version = self.unpack("<4sI")
        self.check_version(version)
        tensors, keys = self.unpack("<QQ")
        self.check_limit(tensors, limits.GGUF_TENSORS, "tensors")
        self.count_values(keys)

        metadata: dict[str, Any] = {}
        for index in range(keys):
            key = self.name("key", index, metadata)
            metadata[key] = self.value(*self.unpack("<I"))
        infos: dict[str, TensorInfo] = {}
        for index in range(tensors):
            name = self.name("tensor", index, infos)
            (dimensions,) = self.unpack("<I")
            check_dimensions(self.file, name, dimensions)
            *lengths, type_id, offset = self.unpack(f"<{dimensions}QIQ")
            shape = tuple(reversed(lengths))
            infos[name] = TensorInfo(shape, count_elements(self.file, name, shape), type_id, offset)
        return Header(metadata, infos, self.position)

    def check_version(self, version: int) -> None:
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise self.file.error(
                "this is big-endian GGUF, and fastq4 reads only little-endian files"
            )
        if version not in (2, 3):
            raise self.file.error(f"this is GGUF version {version}, and fastq4 reads 2 and 3")

    def check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.file.error(f"{self.subject} claims {count} {what}; the limit is {limit}")

    def count_values(self, count: int) -> None:
        self.values += count
        self.check_limit(self.values, limits.GGUF_VALUES, "keys and inner arrays")

    def take(self, size: int) -> Array:
        """Returns the next `size` bytes, and moves past them."""
        start, self.position = self.position, self.position + size
        if self.position > self.file.size:
            raise self.file.truncated_error(self.subject, self.position)
        self.check_limit(self.position, limits.GGUF_HEADER_BYTES, "bytes of header")
        return self.file.read(start, self.position)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)).data)

    def text(self) -> str:
        return decode_text(self.take(*self.unpack("<Q")).tobytes())

    def name(self, kind: str, index: int, seen: dict[str, Any]) -> str:
        self.subject = f"the name of {kind} {index}"
        (size,) = self.unpack("<Q")
        self.check_limit(size, limits.GGUF_NAME_BYTES, "bytes")
        name = decode_text(self.take(size).tobytes())
        self.subject = f"{kind} {quoted(name)}"
        if name in seen:
            raise self.file.error(f"{self.subject} appears twice")
        return name

    def value(self, code: int) -> Any:
        if code == STRING:
            return self.text()
        if code == ARRAY:
            return self.array(depth=1)
        return python_number(self.numbers(code, 1).item(), code)

    def array(self, depth: int) -> Any:
        self.check_limit(depth, limits.GGUF_NESTING, "levels of nesting")
        code, count = self.unpack("<IQ")
        if code == STRING:
            return self.string_array(count)
        if code == ARRAY:
            self.count_values(count)
            return tuple(self.array(depth + 1) for _ in range(count))
        return self.numbers(code, count)

    def numbers(self, code: int, count: int) -> Array:
        if code not in NUMBER_TYPES:
            raise self.file.error(f"{self.subject} has the unknown value type {code}")
        raw = self.take(count * NUMBER_TYPES[code].itemsize)
        if code == BOOL and raw.max(initial=0) > 1:
            raise self.file.error(f"{self.subject} holds {raw.max()} as a bool")
        return raw.view(NUMBER_TYPES[code])

    def string_array(self, count: int) -> Strings:
        """Skips over the strings without decoding them. This loop dominates the time of `load`."""
        self.strings += count
        self.check_limit(self.strings, limits.GGUF_STRINGS, "strings")
        end, remaining, read_length = self.position, count, LENGTH.unpack_from
        while remaining and end + 8 <= min(self.file.size, limits.GGUF_HEADER_BYTES):
            window = self.file.read(end, end + min(8 * remaining, _SCAN_BYTES)).data
            offset, last = 0, len(window) - 8
            while offset <= last and remaining:
                offset += 8 + read_length(window, offset)[0]
                remaining -= 1
            end += offset
        if remaining:
            end += 8  # a length lies past the end of the file or the limit; `take` will raise
        return Strings(self.take(end - self.position), count)
