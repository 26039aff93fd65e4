"""compressed-tensors, from llm-compressor or auto-round. For N outputs, K inputs and G groups:

weight_packed        int32 (N, K * bits / 32), each code plus 2^(bits - 1); uint8 (N, K / 2) for FP4
weight               int8 or E4M3 (N, K), in place of weight_packed
weight_scale         float (N, G); E4M3 for NVFP4, and an exponent byte for MXFP4 and MXFP8
weight_zero_point    int32 (N * bits / 32, G), packed along N, or int8 (N, G); optional
weight_g_idx         int32 (K,), each input's group; optional
weight_global_scale  float32, NVFP4's divisor
weight_shape         (N, K)
"""

import functools
from collections.abc import Iterator

import numpy as np

from ..._core.arrays import Array
from ..._core.formats import AFFINE_BITS
from ..._tensor.qtensor import QTensor
from . import integers, small_floats
from .layer import FLOATS, Found, Names, Parts, Plan, prefixes
from .settings import Settings

# The last three serve only to round activations, which fastq4 does in its own way.
_PARTS = (
    *("weight_packed", "weight", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("weight_global_scale", "weight_shape"),
    *("input_scale", "input_zero_point", "input_global_scale"),
)
_EXPONENTS = ("u8", "f8_e8m0")
_INDICES = ("i32", "i64")


def find_layers(tensors: Names, settings: Settings) -> Iterator[Found]:
    for prefix in prefixes(tensors, "weight_packed", "weight_scale"):
        weight = tensors.get(f"{prefix}weight")
        if weight is None or weight.format not in FLOATS:  # or it was calibrated, but not rounded
            plan = functools.partial(_plan, settings)
            yield Found(f"{prefix}weight", settings.method, prefix, _PARTS, plan)


def _plan(settings: Settings, parts: Parts) -> Plan:
    settings.check()
    name = "weight" if "weight" in parts else "weight_packed"
    if name not in parts or parts[name].format in ("i32", "i8"):
        return _plan_integers(settings, parts)
    if "weight_zero_point" in parts and parts["weight_zero_point"].data.any():
        raise ValueError("it has zero points, which fastq4's FP4 and FP8 formats lack")
    if "weight_g_idx" in parts:
        raise ValueError("it has a weight_g_idx, which fastq4 reads only for integer codes")
    if name == "weight":
        codes = parts.array(name, ["f8_e4m3"])
        if "weight_scale" in parts and parts["weight_scale"].format in FLOATS:
            raise ValueError("it is FP8 with float scales, and fastq4 reads only MXFP8")
        return small_floats.plan("mxfp8", codes, parts.array("weight_scale", _EXPONENTS))
    codes, scales = parts.array(name, ["u8"]), parts.array("weight_scale", ("f8_e4m3", *_EXPONENTS))
    if parts["weight_scale"].format in _EXPONENTS:
        return small_floats.plan("mxfp4", codes, scales)
    return small_floats.plan("nvfp4", codes, scales, divisor=parts.floats("weight_global_scale", 1))


def _plan_integers(settings: Settings, parts: Parts) -> Plan:
    is_packed = "weight" not in parts
    if is_packed:
        codes = parts.matrix("weight_packed", ["i32"])
        rows, cols = parts.array("weight_shape", _INDICES, (2,)).tolist()
        named = settings.integers("num_bits")
        bits = integers.choose_bits(named, AFFINE_BITS, cols, codes.shape[1])
        parts.array("weight_packed", ["i32"], (rows, codes.shape[1]))
    else:
        codes, bits = parts.matrix("weight", ["i8"]), 8
        rows, cols = codes.shape
    scales = _for_each_row(parts.array("weight_scale", FLOATS), "weight_scale", rows)
    count = scales.shape[1]
    if "weight_zero_point" not in parts and settings.every("symmetric") == [False]:
        raise ValueError("it has no weight_zero_point, but 'symmetric' is false")
    groups = integers.arrange_groups(_group_of(settings, parts, cols, count), count, bits)

    def convert() -> QTensor:
        words = codes
        if not is_packed:
            words = np.pad(codes.view(np.uint8), [(0, 0), (0, -cols % 4)])
            words ^= 0x80
        zeros = _zero_points(parts, bits, rows, count)
        return integers.affine(words.view(np.uint32), bits, scales, zeros, groups)

    return Plan(f"affine{bits}", (rows, cols), convert)


def _for_each_row(array: Array, name: str, rows: int) -> Array:
    """The strategy `tensor` has one value, `channel` one for each row, and `group` several."""
    if array.size == 1:
        return np.broadcast_to(array.reshape(1, 1), (rows, 1))
    if array.ndim != 2 or len(array) != rows or not array.size:
        raise ValueError(
            f"its {name} has shape {array.shape} for {rows} rows, "
            "but fastq4 reads only the strategies 'tensor', 'channel' and 'group'"
        )
    return array


def _group_of(settings: Settings, parts: Parts, cols: int, count: int) -> Array:
    is_reordered = settings.every("actorder") in (["group"], ["dynamic"], [True])
    if "weight_g_idx" in parts:
        group_of = parts.array("weight_g_idx", _INDICES, (cols,))
        if (group_of != -1).any():  # -1 is its value before calibration
            return group_of
    elif count > 1 and is_reordered:
        raise ValueError("it has no weight_g_idx, which its 'actorder' needs")
    sizes = settings.integers("group_size") or [cols // count]  # a preset, such as W4A16, has none
    return integers.groups_in_order(cols, count, sizes)


def _zero_points(parts: Parts, bits: int, rows: int, count: int) -> Array | int:
    name, offset = "weight_zero_point", 1 << (bits - 1)
    if name not in parts:
        return offset
    if parts[name].format == "i32":
        words = parts.array(name, ["i32"], (integers.words_for(rows, bits), count))
        return integers.unpack(words.T, bits, rows).T
    points = _for_each_row(parts.array(name, ["i8"]), name, rows)
    if points.shape[1] != count:
        raise ValueError(f"its {name} has shape {points.shape}, but it has {count} groups")
    return points.view(np.uint8) + np.uint8(offset)
