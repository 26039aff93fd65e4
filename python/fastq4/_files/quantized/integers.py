"""Integer codes with a scale and a zero point for each group, as an affine format.

scale * (code - zero) is scale * code + bias, where bias = -scale * zero. For 16-bit scales, float32
holds that bias exactly.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..._core import _fastq4, settings
from ..._core.arrays import FLOAT32, Array, aligned_empty, clean
from ..._core.formats import BFLOAT16_BITS, GROUP_SIZES
from ..._tensor.columns import PADDING, make_columns
from ..._tensor.qtensor import QTensor, wrap

_MAX_PADDING = 4  # stored columns for each real one, which groups of 8 reach
_CHUNK_SCALES = 1 << 16  # converted at a time, so that the temporaries stay in the cache


class Groups(NamedTuple):
    """How a layer's groups become those of an affine format, whose sizes are fixed."""

    cols: int
    size: int
    sources: Array  # for each new group, the layer's group that it is a part of
    order: Array | None  # of the stored columns, if that is not simply 0, 1, ...


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def choose_bits(named: Collection[int], supported: Collection[int], codes: int, words: int) -> int:
    """Which of the widths that the settings name puts `codes` codes in `words` words."""
    fitting = [bits for bits in named or supported if words_for(codes, bits) == words]
    if len(fitting) != 1:
        raise ValueError(
            f"it has {codes} codes in {words} words, but the settings give {sorted(named)} bits"
        )
    if fitting[0] not in supported:
        listed = ", ".join(map(str, supported))
        raise ValueError(f"it has {fitting[0]} bits, but fastq4 reads only {listed}")
    return fitting[0]


def groups_in_order(cols: int, count: int, named: Collection[int]) -> Array:
    """Each column's group, given the group sizes that the settings name. The last may be short."""
    fitting = [size for size in named if size > 0 and -(-cols // size) == count]
    if count > 1 and len(fitting) != 1:
        raise ValueError(
            f"it has {count} groups in {cols} columns, but the settings give a group_size of "
            f"{sorted(named)}"
        )
    return np.arange(cols) // (fitting[0] if count > 1 else cols)


def arrange_groups(group_of: Array, count: int, bits: int) -> Groups:
    """Sorts the columns by group, and cuts the groups into equal parts, padded if need be."""
    cols = group_of.size
    if group_of.min() < 0 or group_of.max() >= count:
        raise ValueError(f"its g_idx must be in range({count}), since it has that many groups")
    lengths = np.bincount(group_of, minlength=count)
    padded = -(-lengths // GROUP_SIZES[0]) * GROUP_SIZES[0]
    size = max(size for size in GROUP_SIZES if not (padded % size).any())
    sources = np.repeat(np.arange(count), padded // size)
    if sources.size * size == cols and (group_of[:-1] <= group_of[1:]).all():
        return Groups(cols, size, sources, None)

    if sources.size * size > _MAX_PADDING * cols + size:
        raise ValueError(f"it has {count} groups in {cols} columns; the smallest group_size is 8")
    if words_for(cols, bits) > _fastq4.MAX_REORDERED_WORDS:
        limit = _fastq4.MAX_REORDERED_WORDS * 32 // bits
        raise ValueError(f"it has {cols} columns to reorder; the limit is {limit}")
    padding_before = np.cumsum(padded - lengths) - (padded - lengths)
    order = np.full(sources.size * size, PADDING, np.int32)
    order[np.arange(cols) + padding_before.repeat(lengths)] = np.argsort(group_of, kind="stable")
    return Groups(cols, size, sources, order)


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row of a bit stream, as uint8."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    runs = np.pad(stream, [(0, 0), (0, -stream.shape[1] % bits)]).reshape(len(stream), -1, bits)
    codes = np.empty((*runs.shape[:2], 8), np.uint8)  # 8 codes fill `bits` bytes
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes[..., index] = code & ((1 << bits) - 1)
    return codes.reshape(len(stream), -1)[:, :count]


def affine(codes: Array, bits: int, scales: Array, zeros: Array | int, groups: Groups) -> QTensor:
    """`codes` is uint32 (rows, words). `scales` and `zeros` are (rows, groups), with any strides.

    Writable codes are taken to be the caller's own copy, and may be reordered in place.
    """
    if groups.order is not None:
        shape = len(codes), groups.order.size * bits // 32
        is_reusable = codes.flags.writeable and codes.shape == shape
        source, codes = codes, codes if is_reusable else aligned_empty(shape, np.uint32)
        _fastq4.reorder_codes(source, codes, groups.order, bits, settings.current())
    planes = _scales_and_biases(scales, zeros, groups.sources)
    stored = QTensor.from_affine(codes, *planes, group_size=groups.size, bits=bits)
    columns = make_columns(groups.cols, groups.order, None)
    return wrap(stored._matrix, (len(codes), groups.cols), columns=columns)


def _scales_and_biases(scales: Array, zeros: Array | int, sources: Array) -> tuple[Array, Array]:
    if isinstance(zeros, np.ndarray) and zeros.min() == zeros.max():
        zeros = int(zeros.flat[0])
    dtype = scales.dtype if _holds_biases(scales, zeros) else FLOAT32
    planes = aligned_empty((2, len(scales), sources.size), dtype)
    groups = slice(None) if np.array_equal(sources, np.arange(scales.shape[1])) else sources
    step = max(_CHUNK_SCALES // sources.size, 1)
    for first in range(0, len(scales), step):
        rows = slice(first, first + step)
        own = np.ascontiguousarray(scales[rows, groups])
        wide = clean(own, FLOAT32)
        with np.errstate(all="ignore"):  # a damaged scale stays visible, as infinity or NaN
            biases = -wide * (zeros if isinstance(zeros, int) else zeros[rows, groups])
        planes[0, rows] = wide if dtype == FLOAT32 else own
        if dtype == BFLOAT16_BITS:
            planes[1, rows].view(np.uint16)[...] = biases.view(np.uint32) >> 16
        else:
            planes[1, rows] = biases
    return planes[0], planes[1]


def _holds_biases(scales: Array, zeros: Array | int) -> bool:
    """A power of two, as symmetric layers have, changes only a scale's exponent."""
    if not isinstance(zeros, int) or zeros & (zeros - 1):
        return False
    if scales.dtype != np.float16:
        return True
    bits = scales.view(np.uint16)  # which order like the magnitudes, and compare much faster
    return bool((bits & 0x7FFF).max() < np.float16(256).view(np.uint16))
