"""The NumPy decoders of ggml's formats of 1 to 3 bits."""

import functools

import numpy as np

from .._core.arrays import Array
from .._tensor.qtensor import QTensor
from ._blocks import f16, fields, per_weight, unpack
from ._grids import GRIDS

_IQ2_LEVELS = (8, 25, 43)
_LEVELS = {
    "iq1_s": (-1, 0, 1),
    "iq2_xxs": _IQ2_LEVELS,
    "iq2_xs": _IQ2_LEVELS,
    "iq2_s": _IQ2_LEVELS,
    "iq3_xxs": (4, 12, 20, 28, 36, 44, 52, 62),
    "iq3_s": (1, 3, 5, 7, 9, 11, 13, 15),
}


def _q2_k(w: QTensor) -> Array:
    both, codes, factor, bias_factor = fields(w, 16, 64, 2, 2)
    scales, minimums = f16(factor) * (both & 15), f16(bias_factor) * (both >> 4)
    return per_weight(scales, 16) * unpack(codes, 2, 32) - per_weight(minimums, 16)


def _q3_k(w: QTensor) -> Array:
    third_bits, codes, low, high, factor = fields(w, 32, 64, 8, 4, 2)
    scales = f16(factor) * (unpack(low, 4, 8) + 16 * unpack(high, 2, 4) - 32)
    return per_weight(scales, 16) * (unpack(codes, 2, 32) + 4 * unpack(third_bits, 1, 32) - 4)


def _tq1_0(w: QTensor) -> Array:
    *runs, scale = fields(w, 32, 16, 4, 2)
    digits = [
        run.astype(np.int32) * 3 ** (k + 1) // 256 % 3
        for run, count in zip(runs, (5, 5, 4), strict=True)
        for k in range(count)
    ]
    return f16(scale) * (np.hstack(digits).astype(np.int8) - 1)


def _tq2_0(w: QTensor) -> Array:
    codes, scale = fields(w, 64, 2)
    return f16(scale) * (unpack(codes, 2, 32) - 1)


@functools.cache
def _grid(name: str) -> Array:
    """Shape (entries, 8), or in IQ3 (entries, 4)."""
    ranks = np.frombuffer(GRIDS[name].encode(), np.uint8) - ord("0")
    if not name.startswith("iq3"):
        ranks = np.stack(np.divmod(ranks, 3), axis=1)
    return np.array(_LEVELS[name], np.float32)[ranks.reshape(-1, 4 if "iq3" in name else 8)]


def _look_up(name: str, low: Array, high: Array | int = 0) -> Array:
    """The levels of each block's entries, whose indices are `low + 256 * high`."""
    return _grid(name)[low + 256 * np.asarray(high, np.intp)].reshape(len(low), 256)


def _words(field: Array, size: int) -> Array:
    return field.copy().view(f"<u{size}")


def _four_values(words: Array, bits: int) -> Array:
    """The lowest four values of `bits` bits of each word."""
    values = words[..., None] >> bits * np.arange(4, dtype=np.uint8) & (1 << bits) - 1
    return values.reshape(len(words), 4 * words.shape[1])


def _signs(bits: Array) -> Array:
    return 1 - 2 * unpack(bits, 1, 1)


def _even_signs(seven_bits: Array) -> Array:
    """The eighth sign of each run is the product of the other seven."""
    signs = _signs(seven_bits.astype(np.uint8)).reshape(-1, 8)
    signs[:, 7] = signs.prod(axis=1)
    return signs.reshape(-1, 256)


def _scales(factor: Array, stored: Array) -> Array:
    """A scale for each weight. A stored value s stands for 2s + 1."""
    return per_weight(factor * (2 * stored.astype(np.float32) + 1), 256 // stored.shape[1])


def _deltas(is_negative: Array) -> Array:
    return per_weight(0.125 - is_negative.astype(np.float32) / 4, 256 // is_negative.shape[1])


def _iq1_s(w: QTensor) -> Array:
    factor, low, rest = fields(w, 2, 32, 16)
    words = _words(rest, 2)
    levels = _look_up("iq1_s", low, _four_values(words, 3)) + _deltas(words >> 15)
    return _scales(f16(factor), words >> 12 & 7) * levels


def _iq1_m(w: QTensor) -> Array:
    low, rest, scales = fields(w, 32, 16, 8)
    nibbles, words = unpack(rest, 4, 1), _words(scales, 2)
    factor = ((words >> 12) @ 16 ** np.arange(4)).astype(np.uint16)[:, None]
    levels = _look_up("iq1_s", low, nibbles & 7) + _deltas(nibbles >> 3)
    return _scales(f16(factor), _four_values(words, 3)) * levels


def _seven_sign_values(w: QTensor, factor: Array, indices: Array, words: Array) -> Array:
    """IQ2_XXS and IQ3_XXS, in which one word has a group's signs and its scale."""
    levels = _look_up(w.format, indices) * _even_signs(_four_values(words, 7))
    return _scales(factor, words >> 28) * levels


def _iq2_xxs(w: QTensor) -> Array:
    factor, groups = fields(w, 2, 64)
    words = _words(groups, 4)
    return _seven_sign_values(w, f16(factor) / 8, _four_values(words[:, ::2], 8), words[:, 1::2])


def _iq2_xs(w: QTensor) -> Array:
    factor, runs, scales = fields(w, 2, 64, 8)
    words = _words(runs, 2)
    levels = _look_up("iq2_xs", words & 511) * _even_signs(words >> 9)
    return _scales(f16(factor) / 8, unpack(scales, 4, 1)) * levels


def _iq2_s(w: QTensor) -> Array:
    factor, low, signs, high, scales = fields(w, 2, 32, 32, 8, 8)
    levels = _look_up("iq2_s", low, unpack(high, 2, 1)) * _signs(signs)
    return _scales(f16(factor) / 8, unpack(scales, 4, 1)) * levels


def _iq3_xxs(w: QTensor) -> Array:
    factor, indices, rest = fields(w, 2, 64, 32)
    return _seven_sign_values(w, f16(factor) / 4, indices, _words(rest, 4))


def _iq3_s(w: QTensor) -> Array:
    factor, low, high, signs, scales = fields(w, 2, 64, 8, 32, 4)
    levels = _look_up("iq3_s", low, unpack(high, 1, 1)) * _signs(signs)
    return _scales(f16(factor), unpack(scales, 4, 1)) * levels


LOW_BIT_DECODERS = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "tq1_0": _tq1_0,
    "tq2_0": _tq2_0,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
}
