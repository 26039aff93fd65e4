"""Each format's definition in plain NumPy, independent of the native decoders."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.arrays import Array
from .._tensor.qtensor import QTensor


def _floats(array: Any) -> Array:
    """Float32, from float32, float16, or bfloat16 as itself or as its bits."""
    if array.dtype.kind == "f":
        return np.asarray(array, np.float32)
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _fields(w: QTensor, *sizes: int) -> list[Array]:
    """The bytes of each field, with one row for each block."""
    return np.split(w.data.reshape(-1, sum(sizes)), np.cumsum(sizes[:-1]), axis=1)


def _f16(field: Array) -> Array:
    return _floats(field.copy().view(np.float16))


def _unpack(field: Array, bits: int, span: int) -> Array:
    """Each `span` bytes hold `span` codes in their lowest `bits`, then as many in the next."""
    blocks, size = field.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = field.reshape(blocks, size // span, 1, span) >> shifts & (1 << bits) - 1
    return codes.reshape(blocks, size * 8 // bits).view(np.int8)


def _in_runs(per_run: Array, length: int) -> Array:
    return np.repeat(per_run, length, axis=1)


def _q4_0(w: QTensor) -> Array:
    scale, nibbles = _fields(w, 2, 16)
    return _f16(scale) * (_unpack(nibbles, 4, 16) - 8)


def _q4_1(w: QTensor) -> Array:
    scale, bias, nibbles = _fields(w, 2, 2, 16)
    return _f16(scale) * _unpack(nibbles, 4, 16) + _f16(bias)


def _q5_0(w: QTensor) -> Array:
    scale, fifths, nibbles = _fields(w, 2, 4, 16)
    return _f16(scale) * (_unpack(nibbles, 4, 16) + 16 * _unpack(fifths, 1, 1) - 16)


def _q5_1(w: QTensor) -> Array:
    scale, bias, fifths, nibbles = _fields(w, 2, 2, 4, 16)
    return _f16(scale) * (_unpack(nibbles, 4, 16) + 16 * _unpack(fifths, 1, 1)) + _f16(bias)


def _q8_0(w: QTensor) -> Array:
    scale, codes = _fields(w, 2, 32)
    return _f16(scale) * codes.view(np.int8)


def _k_values(header: Array, codes: Array) -> Array:
    units, first, rest = np.split(header, [4, 12], axis=1)
    early, late = first & 63, _unpack(rest, 4, 4).view(np.uint8) | first >> 6 << 4
    scales = _f16(units[:, :2]) * np.hstack([early[:, :4], late[:, :4]])
    biases = _f16(units[:, 2:]) * np.hstack([early[:, 4:], late[:, 4:]])
    return _in_runs(scales, 32) * codes - _in_runs(biases, 32)


def _q4_k(w: QTensor) -> Array:
    header, nibbles = _fields(w, 16, 128)
    return _k_values(header, _unpack(nibbles, 4, 32))


def _q5_k(w: QTensor) -> Array:
    header, fifths, nibbles = _fields(w, 16, 32, 128)
    return _k_values(header, _unpack(nibbles, 4, 32) + 16 * _unpack(fifths, 1, 32))


def _q6_k(w: QTensor) -> Array:
    nibbles, crumbs, scales, unit = _fields(w, 128, 64, 16, 2)
    codes = _unpack(nibbles, 4, 64) + 16 * _unpack(crumbs, 2, 32)
    return _in_runs(_f16(unit) * scales.view(np.int8), 16) * (codes - 32)


_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
_FP4_SIZES = np.array([0, 1, 2, 3, 4, 6, 8, 12], np.int8)


def _iq4_nl(w: QTensor) -> Array:
    scale, nibbles = _fields(w, 2, 16)
    return _f16(scale) * _IQ4_LEVELS[_unpack(nibbles, 4, 16)]


def _iq4_xs(w: QTensor) -> Array:
    unit, tops, rest, nibbles = _fields(w, 2, 2, 4, 128)
    scales = _f16(unit) * (_unpack(rest, 4, 1) + 16 * _unpack(tops, 2, 1) - 32)
    return _in_runs(scales, 32) * _IQ4_LEVELS[_unpack(nibbles, 4, 16)]


def _mxfp4(w: QTensor) -> Array:
    exponent, nibbles = _fields(w, 1, 16)
    levels = np.concatenate([_FP4_SIZES, -_FP4_SIZES])[_unpack(nibbles, 4, 16)]
    return np.ldexp(levels.astype(np.float32), exponent.astype(np.int32) - 128)


def _affine(w: QTensor) -> Array:
    codes = w.data if w.format == "affine8" else np.stack([w.data & 15, w.data >> 4], axis=-1)
    scales, biases = (_floats(a).astype(np.float64).reshape(-1, 1) for a in (w.scales, w.biases))
    return scales * codes.reshape(len(scales), w.group_size or 0) + biases


def _i2_s(w: QTensor) -> Array:
    shifts = np.array([[6], [4], [2], [0]], np.uint8)
    codes = w.data.reshape(-1, 1, 32) >> shifts & 3
    return _floats(w.scales) * (codes.view(np.int8) - 1).astype(np.float32)


def _dense(dtype: type[np.generic]) -> Callable[[QTensor], Array]:
    return lambda w: _floats(w.data.reshape(-1).view(dtype))


_DECODERS = {
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q4_k": _q4_k,
    "iq4_nl": _iq4_nl,
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "q8_0": _q8_0,
    "affine4": _affine,
    "affine8": _affine,
    "i2_s": _i2_s,
    "f32": _dense(np.float32),
    "f16": _dense(np.float16),
    "bf16": _dense(np.uint16),
}


def decode(w: QTensor) -> Array:
    """The values as the format's owner defines them: float32, or float64 for an affine format."""
    return _DECODERS[w.format](w).reshape(w.shape)
