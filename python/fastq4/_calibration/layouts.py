"""How each format stores its scales, and how its blocks are put together from their fields.

csrc/formats has a diagram of each block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._core.arrays import Array, Floats


class Storage(NamedTuple):
    """The numbers that a scale or bias can be. See `fq_storage` in calibration.h."""

    mantissa_bits: int
    least_step: float
    lowest: float
    highest: float


FLOAT16 = Storage(10, 2**-24, -65504, 65504)
BFLOAT16 = Storage(7, 2**-100, -(2**60), 2**60)
FLOAT32 = BFLOAT16._replace(mantissa_bits=20)  # the most that the native code can round to
_E4M3 = Storage(3, 2**-9, 0, 448)
_POWERS_OF_TWO = Storage(0, 2**-126, 2**-126, 2**60)


def _integers(lowest: int, highest: int) -> Storage:
    return Storage(20, 1, lowest, highest)


class Fields(NamedTuple):
    """The contents of some blocks. Each array has a row for each block."""

    codes: Array  # uint8
    scales: Floats
    biases: Floats
    super_scale: Floats  # what `scales` and `biases` are multiples of
    super_bias: Floats


class Layout(NamedTuple):
    codes: int  # how many there are
    group: int | None  # the weights that share a scale; `None` for the tensor's `group_size`
    join: Callable[[Fields], list[Array]]  # gives the bytes of each part of the blocks
    scale: Storage | None = FLOAT16  # `None` for the type of the tensor's array of scales
    bias: Storage | None = None
    has_super_scales: bool = False


def _interleave(values: Array, bits: int, run: int) -> Array:
    """Packs the low `bits` of each value. Values that are `run` apart share a byte."""
    parts = values.reshape(len(values), -1, 8 // bits, run) & np.uint8((1 << bits) - 1)
    packed = parts[:, :, 0]
    for index in range(1, 8 // bits):
        packed = packed | parts[:, :, index] << np.uint8(index * bits)
    return packed.reshape(len(values), -1)


def _halves(*values: Floats) -> Array:
    return np.hstack(values).astype("<f2").view(np.uint8)


def _bytes(values: Floats) -> Array:
    return values.astype(np.int16).astype(np.uint8)


def _exponents(scales: Floats, bias: int) -> Array:
    return _bytes(np.frexp(scales)[1] + (bias - 1))


def _e4m3(scales: Floats) -> Array:
    normal = (scales.view(np.int32) >> 20) - (127 - 7 << 3)
    return _bytes(np.where(scales < 2**-6, scales * 2**9, normal))


def _five_bits(codes: Array) -> list[Array]:
    return [_interleave(codes >> 4, 1, 1), _interleave(codes, 4, 16)]


def _k_scales(f: Fields) -> list[Array]:
    scales, biases = _bytes(f.scales), _bytes(-f.biases)
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, biases)]
    return [_halves(f.super_scale, f.super_bias), *firsts, scales[:, 4:] & 15 | biases[:, 4:] << 4]


def _q2_k(f: Fields) -> list[Array]:
    scales = _bytes(f.scales - 16 * f.biases)
    return [scales, _interleave(f.codes, 2, 32), _halves(f.super_scale, f.super_bias)]


def _q3_k(f: Fields) -> list[Array]:
    scales = _bytes(f.scales + 32)
    codes = [_interleave(f.codes >> 2, 1, 32), _interleave(f.codes, 2, 32)]
    return [
        *codes,
        _interleave(scales, 4, 8),
        _interleave(scales >> 4, 2, 4),
        _halves(f.super_scale),
    ]


def _q5_k(f: Fields) -> list[Array]:
    return [*_k_scales(f), _interleave(f.codes >> 4, 1, 32), _interleave(f.codes, 4, 32)]


def _q6_k(f: Fields) -> list[Array]:
    codes = [_interleave(f.codes, 4, 64), _interleave(f.codes >> 4, 2, 32)]
    return [*codes, _bytes(f.scales), _halves(f.super_scale)]


def _iq4_xs(f: Fields) -> list[Array]:
    scales = _bytes(f.scales + 32)
    packed_scales = [_interleave(scales >> 4, 2, 1), _interleave(scales, 4, 1)]
    return [_halves(f.super_scale), *packed_scales, _interleave(f.codes, 4, 16)]


def _tq1_0(f: Fields) -> list[Array]:
    parts = []
    for codes, digits in zip(np.split(f.codes, [160, 240], axis=1), (5, 5, 4), strict=True):
        places = 3 ** np.arange(4, 4 - digits, -1)[:, None]
        numbers = (codes.reshape(len(codes), digits, -1) * places).sum(axis=1)
        parts.append(_bytes((numbers * 256 + 242) // 243))
    return [*parts, _halves(f.scales)]


def _i2_s(f: Fields) -> list[Array]:
    return [_interleave(f.codes.reshape(-1, 4, 32)[:, ::-1], 2, 32)]


def _q4_0(f: Fields) -> list[Array]:
    return [_halves(f.scales), _interleave(f.codes, 4, 16)]


def _affine(bits: int) -> Layout:
    def join(f: Fields) -> list[Array]:
        words = np.zeros((len(f.codes), 4, 1), "<u8")  # 8 codes fill `bits` bytes
        for index in range(8):
            words[..., 0] |= f.codes[:, index::8].astype("<u8") << np.uint64(index * bits)
        return [words.view(np.uint8)[..., :bits].reshape(len(words), -1)]

    return Layout(1 << bits, None, join, None)


_BITSANDBYTES = Layout(
    16, None, lambda f: [f.codes[:, ::2] << 4 | f.codes[:, 1::2]], FLOAT32._replace(lowest=0)
)
_SIX_BITS = _integers(0, 63), _integers(-63, 0)

LAYOUTS = {
    "q4_0": Layout(16, 32, _q4_0),
    "iq4_nl": Layout(16, 32, _q4_0),
    "q4_1": Layout(
        16, 32, lambda f: [_halves(f.scales, f.biases), _interleave(f.codes, 4, 16)], bias=FLOAT16
    ),
    "q5_0": Layout(32, 32, lambda f: [_halves(f.scales), *_five_bits(f.codes)]),
    "q5_1": Layout(
        32, 32, lambda f: [_halves(f.scales, f.biases), *_five_bits(f.codes)], bias=FLOAT16
    ),
    "q8_0": Layout(256, 32, lambda f: [_halves(f.scales), f.codes]),
    "q2_k": Layout(4, 16, _q2_k, _integers(0, 15), _integers(-15, 0), True),
    "q3_k": Layout(8, 16, _q3_k, _integers(-32, 31), None, True),
    "q4_k": Layout(
        16, 32, lambda f: [*_k_scales(f), _interleave(f.codes, 4, 32)], *_SIX_BITS, True
    ),
    "q5_k": Layout(32, 32, _q5_k, *_SIX_BITS, True),
    "q6_k": Layout(64, 16, _q6_k, _integers(-128, 127), None, True),
    "iq4_xs": Layout(16, 32, _iq4_xs, _integers(-32, 31), None, True),
    "mxfp4": Layout(
        16, 32, lambda f: [_exponents(f.scales, 128), _interleave(f.codes, 4, 16)], _POWERS_OF_TWO
    ),
    "mxfp8": Layout(256, 32, lambda f: [_exponents(f.scales, 127), f.codes], _POWERS_OF_TWO),
    "nvfp4": Layout(16, 16, lambda f: [_e4m3(f.scales), _interleave(f.codes, 4, 8)], _E4M3),
    "nf4": _BITSANDBYTES,
    "fp4": _BITSANDBYTES,
    "tq1_0": Layout(3, 256, _tq1_0),
    "tq2_0": Layout(3, 256, lambda f: [_interleave(f.codes, 2, 32), _halves(f.scales)]),
    "i2_s": Layout(3, 32, _i2_s, _integers(1, 1)),
    **{f"affine{bits}": _affine(bits) for bits in (2, 3, 4, 5, 6, 8)},
}
