"""A NumPy decoder for each format, which shares no code with the native decoders that it checks."""

from collections.abc import Callable

import numpy as np

from .._core.arrays import Array
from .._tensor.qtensor import QTensor
from ._blocks import f16, fields, floats, per_weight, unpack
from ._low_bit_decoders import LOW_BIT_DECODERS


def _q4_0(w: QTensor) -> Array:
    scale, nibbles = fields(w, 2, 16)
    return f16(scale) * (unpack(nibbles, 4, 16) - 8)


def _q4_1(w: QTensor) -> Array:
    scale, bias, nibbles = fields(w, 2, 2, 16)
    return f16(scale) * unpack(nibbles, 4, 16) + f16(bias)


def _q5_0(w: QTensor) -> Array:
    scale, high_bits, nibbles = fields(w, 2, 4, 16)
    return f16(scale) * (unpack(nibbles, 4, 16) + 16 * unpack(high_bits, 1, 1) - 16)


def _q5_1(w: QTensor) -> Array:
    scale, bias, high_bits, nibbles = fields(w, 2, 2, 4, 16)
    return f16(scale) * (unpack(nibbles, 4, 16) + 16 * unpack(high_bits, 1, 1)) + f16(bias)


def _q8_0(w: QTensor) -> Array:
    scale, codes = fields(w, 2, 32)
    return f16(scale) * codes.view(np.int8)


def _k_values(header: Array, codes: Array) -> Array:
    """Q4_K and Q5_K. The header has two float16 factors, and a 6-bit scale and minimum for each of
    8 groups. Those of groups 4 to 7 keep their top 2 bits in the bytes of groups 0 to 3."""
    factors, first, nibbles = np.split(header, [4, 12], axis=1)
    groups_0_3 = first & 63
    groups_4_7 = unpack(nibbles, 4, 4).view(np.uint8) | first >> 6 << 4
    scales = f16(factors[:, :2]) * np.hstack([groups_0_3[:, :4], groups_4_7[:, :4]])
    minimums = f16(factors[:, 2:]) * np.hstack([groups_0_3[:, 4:], groups_4_7[:, 4:]])
    return per_weight(scales, 32) * codes - per_weight(minimums, 32)


def _q4_k(w: QTensor) -> Array:
    header, nibbles = fields(w, 16, 128)
    return _k_values(header, unpack(nibbles, 4, 32))


def _q5_k(w: QTensor) -> Array:
    header, high_bits, nibbles = fields(w, 16, 32, 128)
    return _k_values(header, unpack(nibbles, 4, 32) + 16 * unpack(high_bits, 1, 32))


def _q6_k(w: QTensor) -> Array:
    nibbles, high_bits, scales, factor = fields(w, 128, 64, 16, 2)
    codes = unpack(nibbles, 4, 64) + 16 * unpack(high_bits, 2, 32)
    return per_weight(f16(factor) * scales.view(np.int8), 16) * (codes - 32)


_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
_FP4_MAGNITUDES = np.array([0, 1, 2, 3, 4, 6, 8, 12], np.int8)


def _iq4_nl(w: QTensor) -> Array:
    scale, nibbles = fields(w, 2, 16)
    return f16(scale) * _IQ4_LEVELS[unpack(nibbles, 4, 16)]


def _iq4_xs(w: QTensor) -> Array:
    factor, high_bits, low_bits, nibbles = fields(w, 2, 2, 4, 128)
    scales = f16(factor) * (unpack(low_bits, 4, 1) + 16 * unpack(high_bits, 2, 1) - 32)
    return per_weight(scales, 32) * _IQ4_LEVELS[unpack(nibbles, 4, 16)]


def _mxfp4(w: QTensor) -> Array:
    exponent, nibbles = fields(w, 1, 16)
    levels = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])[unpack(nibbles, 4, 16)]
    return np.ldexp(levels.astype(np.float32), exponent.astype(np.int32) - 128)


def _e4m3(field: Array) -> Array:
    """The magnitudes of 8-bit floats. The pattern that means NaN gives 480."""
    exponent, mantissa = np.divmod(np.arange(256) % 128, 8)
    table = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    return table.astype(np.float32)[field]


def _nvfp4(w: QTensor) -> Array:
    scale_bytes, nibbles = fields(w, 4, 32)
    scales = np.where(scale_bytes == 0x7F, np.float32(0), _e4m3(scale_bytes))
    if w.scales is not None:
        factors = np.repeat(w.scales.reshape(-1, 2), w.shape[-1] // 64, axis=0)
        scales = scales * factors[:, :1] / factors[:, 1:]
    levels = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])[unpack(nibbles, 4, 8)]
    return per_weight(scales, 16) * (levels / np.float32(2))


def _mxfp8(w: QTensor) -> Array:
    exponent, codes = fields(w, 1, 32)
    values = np.ldexp(_e4m3(codes), exponent.astype(np.int32) - 127)
    values[(codes & 127 == 127) | (exponent == 255)] = np.nan
    return np.where(codes < 128, values, -values)


_NF4_LEVELS = [
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
_BNB_FP4_LEVELS = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
# Each format's levels, and the number that the int8 kernels multiply them by before rounding.
_LEVEL_TABLES = {"nf4": (_NF4_LEVELS, 112.03), "fp4": (_BNB_FP4_LEVELS, 12)}


def _bitsandbytes(w: QTensor, rounded: bool = False) -> Array:
    table, multiplier = _LEVEL_TABLES[w.format]
    levels = np.rint(np.multiply(table, multiplier)) / multiplier if rounded else np.array(table)
    scales = floats(w.scales).reshape(-1, 1)
    codes = np.stack([w.data >> 4, w.data & 15], axis=-1).reshape(len(scales), w.group_size or 0)
    return scales * levels.astype(np.float32)[codes]


def with_rounded_levels(w: QTensor) -> Array:
    """The values of `w` as the int8 kernels see them, which differ only in `nf4` and `fp4`."""
    is_rounded = w.format in _LEVEL_TABLES and w.stored is w
    return _bitsandbytes(w, True).reshape(w.shape) if is_rounded else decode(w)


def _affine(w: QTensor) -> Array:
    bits = int(w.format[-1])
    eights = np.zeros((w.data.size // bits, 8), np.uint8)  # `bits` bytes hold 8 codes
    eights[:, :bits] = w.data.reshape(-1, bits)
    shifts = np.arange(8, dtype=np.uint64) * np.uint64(bits)
    codes = (eights.view(np.uint64) >> shifts).astype(np.uint8) & (1 << bits) - 1
    scales, biases = (floats(a).astype(np.float64).reshape(-1, 1) for a in (w.scales, w.biases))
    return scales * codes.reshape(len(scales), w.group_size or 0) + biases


def _i2_s(w: QTensor) -> Array:
    shifts = np.array([[6], [4], [2], [0]], np.uint8)
    codes = w.data.reshape(-1, 1, 32) >> shifts & 3
    return floats(w.scales) * (codes.view(np.int8) - 1).astype(np.float32)


def _dense(dtype: type[np.generic]) -> Callable[[QTensor], Array]:
    return lambda w: floats(w.data.reshape(-1).view(dtype))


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
    "nvfp4": _nvfp4,
    "mxfp8": _mxfp8,
    **dict.fromkeys(_LEVEL_TABLES, _bitsandbytes),
    **{f"affine{bits}": _affine for bits in (2, 3, 4, 5, 6, 8)},
    "i2_s": _i2_s,
    **LOW_BIT_DECODERS,
    "f32": _dense(np.float32),
    "f16": _dense(np.float16),
    "bf16": _dense(np.uint16),
}


def decode(w: QTensor) -> Array:
    """Returns the values of `w`, in its shape: as float64 for an affine format, else float32."""
    if w.stored is not w:
        values = decode(w.stored)
        if (order := w.column_order) is not None:
            values = values[..., order >= 0][..., np.argsort(order[order >= 0])]
        return values if w.input_scales is None else values * w.input_scales
    if w.format not in _DECODERS:
        raise NotImplementedError(f"add a NumPy decoder for {w.format} to _DECODERS in {__file__}")
    return _DECODERS[w.format](w).reshape(w.shape)
