"""GPTQ, AWQ and auto-round. For N outputs, K inputs and G groups:

qweight  int32 (K * bits / 32, N), packed along K; in AWQ (K, N / 8), packed along N
qzeros   int32 (G, N * bits / 32), packed along N
scales   float (G, N)
g_idx    int32 (K,), each input's group; optional
"""

import functools
from collections.abc import Iterator

import numpy as np

from ..._core import _fastq4
from ..._core.arrays import Array, aligned_empty
from ..._core.formats import AFFINE_BITS
from ..._core.settings import current
from ..._tensor.qtensor import QTensor
from . import integers
from .layer import FLOATS, Found, Names, Parts, Plan, prefixes
from .settings import Settings

_PARTS = ("qweight", "B", "qzeros", "scales", "g_idx")  # B holds the codes in Marlin's order
_WORDS = ("i32", "u32")
_BITS = {"gptq": (2, 3, 4, 8), "gptq_v2": (2, 3, 4, 8), "awq": (4,)}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its 8 outputs


def find_layers(tensors: Names, settings: Settings) -> Iterator[Found]:
    of_marlin = [prefix for prefix in prefixes(tensors, "B") if f"{prefix}s" in tensors]
    for prefix in prefixes(tensors, "qweight") + of_marlin:
        plan = functools.partial(_plan, settings)
        yield Found(f"{prefix}weight", settings.method, prefix, _PARTS, plan)


def _plan(settings: Settings, parts: Parts) -> Plan:
    settings.check()
    layout = settings.layout()
    if layout not in _BITS:
        raise ValueError(f"it has a qweight, but 'packing_format' gives the layout of {layout}")
    is_awq = layout == "awq"
    codes, scales = parts.matrix("qweight", _WORDS), parts.matrix("scales", FLOATS)
    zeros, (count, rows) = parts.matrix("qzeros", _WORDS), scales.shape
    supported = _BITS[layout]
    if settings.method == "auto-round" and not is_awq:
        supported = AFFINE_BITS  # GPTQModel's 5 and 6 bits are not a bit stream
    bits = integers.choose_bits(settings.integers("bits"), supported, rows, zeros.shape[1])
    parts.array("qzeros", _WORDS, (count, zeros.shape[1]))
    parts.array("qweight", _WORDS, (len(codes), rows // 8 if is_awq else rows))

    cols = len(codes) if is_awq else len(codes) * 32 // bits
    if is_awq and (rows % 8 or cols % 8):
        raise ValueError(f"it is {rows} x {cols}, but AWQ needs multiples of 8")
    if "g_idx" in parts:
        group_of = parts.array("g_idx", ("i32", "i64"))
        if group_of.ndim != 1 or not cols - 32 // bits < group_of.size <= cols:
            raise ValueError(f"its g_idx has shape {group_of.shape}, but it has {cols} columns")
    elif (
        count > 1
        and settings.every("desc_act") == [True]
        and not any(settings.every("static_groups"))
    ):
        raise ValueError("it has no g_idx, which 'desc_act' needs")
    else:
        group_of = integers.groups_in_order(cols, count, settings.integers("group_size"))
    groups = integers.arrange_groups(group_of, count, bits)
    _check_symmetric(settings, _zero_points(zeros[:1], layout, bits, rows), bits)

    def convert() -> QTensor:
        points = _zero_points(zeros, layout, bits, rows)
        words = aligned_empty((rows, integers.words_for(cols, bits)), np.uint32)
        _fastq4.transpose_codes(codes, words, is_awq, current())
        return integers.affine(words, bits, scales.T, points.T, groups)

    return Plan(f"affine{bits}", (rows, groups.cols), convert)


def _zero_points(words: Array, layout: str, bits: int, rows: int) -> Array:
    """Returns them as (groups, rows). The layout "gptq" stores each zero point minus 1."""
    straddles = 32 % bits != 0
    if layout == "gptq" and not straddles:
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
        words = words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    points = integers.unpack(words, bits, rows)
    if layout == "awq":
        return points.reshape(-1, 8).take(_AWQ_NIBBLES, axis=1).reshape(points.shape)
    return (points + 1) % (1 << bits) if layout == "gptq" and straddles else points


def _check_symmetric(settings: Settings, points: Array, bits: int) -> None:
    """GPTQ's two versions differ only by 1 in the zero points, and folders do get mislabelled."""
    middle, first = 1 << (bits - 1), int(points.flat[0])
    if abs(first - middle) == 1 and settings.every("sym") == [True] and (points == first).all():
        raise ValueError(
            f"'sym' is set, but its zero points are {first} and not {middle}; "
            f"{settings.source} probably has the wrong 'checkpoint_format'"
        )
