"""The table of ggml tensor types: id, name and block size.

It includes types that fastq4 cannot decode, so that errors can name them and `inspect` size them.
"""

from typing import NamedTuple

from .._core.formats import TRAILER_BYTES


class GgmlType(NamedTuple):
    name: str
    block_weights: int = 1
    block_bytes: int | None = None  # None if unknown
    trailer_bytes: int = 0

    def nbytes(self, elements: int) -> int | None:
        if self.block_bytes is None:
            return None
        return elements // self.block_weights * self.block_bytes + self.trailer_bytes


GGML_TYPES = {
    0: GgmlType("f32", 1, 4),
    1: GgmlType("f16", 1, 2),
    2: GgmlType("q4_0", 32, 18),
    3: GgmlType("q4_1", 32, 20),
    4: GgmlType("q4_2"),
    5: GgmlType("q4_3"),
    6: GgmlType("q5_0", 32, 22),
    7: GgmlType("q5_1", 32, 24),
    8: GgmlType("q8_0", 32, 34),
    9: GgmlType("q8_1", 32, 36),
    10: GgmlType("q2_k", 256, 84),
    11: GgmlType("q3_k", 256, 110),
    12: GgmlType("q4_k", 256, 144),
    13: GgmlType("q5_k", 256, 176),
    14: GgmlType("q6_k", 256, 210),
    15: GgmlType("q8_k", 256, 292),
    16: GgmlType("iq2_xxs", 256, 66),
    17: GgmlType("iq2_xs", 256, 74),
    18: GgmlType("iq3_xxs", 256, 98),
    19: GgmlType("iq1_s", 256, 50),
    20: GgmlType("iq4_nl", 32, 18),
    21: GgmlType("iq3_s", 256, 110),
    22: GgmlType("iq2_s", 256, 82),
    23: GgmlType("iq4_xs", 256, 136),
    24: GgmlType("i8", 1, 1),
    25: GgmlType("i16", 1, 2),
    26: GgmlType("i32", 1, 4),
    27: GgmlType("i64", 1, 8),
    28: GgmlType("f64", 1, 8),
    29: GgmlType("iq1_m", 256, 56),
    30: GgmlType("bf16", 1, 2),
    31: GgmlType("q4_0_4_4", 32, 18),
    32: GgmlType("q4_0_4_8", 32, 18),
    33: GgmlType("q4_0_8_8", 32, 18),
    34: GgmlType("tq1_0", 256, 54),
    35: GgmlType("tq2_0", 256, 66),
    # Ids 36 to 38 come from bitnet.cpp. An i2_s block of 128 weights may span two rows. Its size is
    # given as 4 weights per byte, so that such a file still opens and only that tensor is refused.
    36: GgmlType("i2_s", 4, 1, TRAILER_BYTES),
    37: GgmlType("i8_s"),
    38: GgmlType("tl1"),
    39: GgmlType("mxfp4", 32, 17),
    40: GgmlType("nvfp4", 64, 36),
    41: GgmlType("q1_0", 128, 18),
    42: GgmlType("q2_0", 64, 18),
    43: GgmlType("f8_e4m3", 1, 1),
}
GGML_IDS = {kind.name: type_id for type_id, kind in GGML_TYPES.items()}
