"""The table of ggml tensor types: id, name and block size.

It includes types that fastq4 cannot decode, so that errors can name them and `inspect` size them.
"""

from typing import NamedTuple

from .._core.formats import BY_CODE, TRAILER_BYTES, Format, Scaling


class GgmlType(NamedTuple):
    name: str
    block_weights: int = 1
    block_bytes: int | None = None  # None if unknown
    trailer_bytes: int = 0

    def nbytes(self, elements: int) -> int | None:
        if self.block_bytes is None:
            return None
        return elements // self.block_weights * self.block_bytes + self.trailer_bytes


def _from_format(format: Format) -> GgmlType:
    if format.scaling is Scaling.TENSOR:
        # bitnet.cpp lets blocks run across rows. So that such a file opens, size it byte by byte.
        return GgmlType(format.name, format.block_weights // format.block_bytes, 1, TRAILER_BYTES)
    return GgmlType(format.name, format.block_weights, format.block_bytes)


# The types that have no header in csrc/formats. A header's entry replaces the one here.
_OTHER_TYPES = {
    4: GgmlType("q4_2"),
    5: GgmlType("q4_3"),
    9: GgmlType("q8_1", 32, 36),
    15: GgmlType("q8_k", 256, 292),
    24: GgmlType("i8", 1, 1),
    25: GgmlType("i16", 1, 2),
    26: GgmlType("i32", 1, 4),
    27: GgmlType("i64", 1, 8),
    31: GgmlType("q4_0_4_4", 32, 18),
    32: GgmlType("q4_0_4_8", 32, 18),
    33: GgmlType("q4_0_8_8", 32, 18),
    # 37 and 38 are bitnet.cpp's.
    37: GgmlType("i8_s"),
    38: GgmlType("tl1"),
    41: GgmlType("q1_0", 128, 18),
    42: GgmlType("q2_0", 64, 18),
    43: GgmlType("f8_e4m3", 1, 1),
}
GGML_TYPES = _OTHER_TYPES | {
    format.ggml_type: _from_format(format) for format in BY_CODE if format.ggml_type is not None
}
GGML_IDS = {kind.name: type_id for type_id, kind in GGML_TYPES.items()}
