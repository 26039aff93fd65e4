"""bitsandbytes' NF4 and FP4. A layer describes itself, so config.json is not needed:

weight                   the flattened codes, high nibble first, under any dtype
weight.absmax            float32, one for each block of the flattened weights; uint8 if nested
weight.quant_map         float32 (16,), the levels
weight.nested_quant_map  float32 (256,), the levels of a nested absmax
weight.nested_absmax     float32, one for each block of absmax
weight.quant_state.bitsandbytes__nf4, or __fp4: JSON with the shape and the block sizes
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.arrays import Floats
from ..._core.formats import GROUP_SIZES
from ..._ops.quantize import dequantize
from ..._tensor.qtensor import QTensor
from .. import limits
from ..errors import quoted
from ..file import ArrayFile
from ..json_files import is_count, read_json
from .layer import Found, Names, Parts, Plan

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_FORMATS = ("nf4", "fp4")


def find_layers(tensors: Names) -> Iterator[Found]:
    for weight, marker, format in (name.rpartition(_STATE) for name in tensors):
        if marker:
            plan = functools.partial(_plan, format)
            yield Found(weight, "bitsandbytes", weight, (*_PARTS, _STATE + format), plan)


def _plan(format: str, parts: Parts) -> Plan:
    if format not in _FORMATS:
        raise ValueError(f"its type is {quoted(format)}, but fastq4 reads nf4 and fp4")
    text = parts.array(_STATE + format, ["u8"]).reshape(-1)
    state = read_json(ArrayFile(parts[_STATE + format].path, text), "its quant_state")
    shape: Any = state.get("shape")
    block = _size(state, "blocksize")
    is_shape = isinstance(shape, list) and 2 <= len(shape) <= limits.DIMENSIONS
    if not (is_shape and all(is_count(length) and length for length in shape)):
        raise ValueError(f"its quant_state has the shape {quoted(shape)}, but needs a matrix's")
    size, stored = math.prod(shape), parts[""].data.size if "" in parts else 0
    if stored != -(-size // 2):
        raise ValueError(f"it has {stored} bytes of codes, but its shape is {tuple(shape)}")
    levels = parts.floats(".quant_map", 16)
    if not np.allclose(levels, _levels(format), rtol=2**-8, atol=0):  # it may be cast to bfloat16
        raise ValueError(f"its quant_map is not that of {format}")
    # Blocks run on from one row into the next, so a group must divide both.
    group = math.gcd(block, shape[-1], GROUP_SIZES[-1])

    def convert() -> QTensor:
        codes, absmax = parts[""].data, _absmax(parts, state, -(-size // block))
        if group in GROUP_SIZES:
            scales = absmax if group == block else absmax.repeat(block // group)[: size // group]
            return QTensor.from_buffer(codes, format, shape, scale=scales, group_size=group)
        values = _levels(format)[np.stack([codes >> 4, codes & 15], axis=1).reshape(-1)[:size]]
        values *= absmax.repeat(min(block, size))[:size]
        return QTensor.from_buffer(values, "f32", shape)

    return Plan(format if group in GROUP_SIZES else "f32", tuple(shape), convert)


def _size(state: dict[str, Any], key: str) -> int:
    size: int = state.get(key, 0)
    if not (is_count(size) and 0 < size <= 1 << 16):
        raise ValueError(f"its quant_state has the {key} {quoted(state.get(key))}")
    return size


def _absmax(parts: Parts, state: dict[str, Any], blocks: int) -> Floats:
    if ".nested_absmax" not in parts:
        return parts.floats(".absmax", blocks)
    offset: Any = state.get("nested_offset")
    block = _size(state, "nested_blocksize")
    if type(offset) not in (int, float) or not abs(offset) < 1e38:
        raise ValueError(f"its quant_state has the nested_offset {quoted(offset)}")
    codes = parts.array(".absmax", ["u8"], (blocks,))
    absmax: Floats = parts.floats(".nested_quant_map", 256).take(codes)
    absmax *= parts.floats(".nested_absmax", -(-blocks // block)).repeat(block)[:blocks]
    absmax += np.float32(offset)
    return absmax


@functools.cache
def _levels(format: str) -> Floats:
    codes = bytes.fromhex("0123456789abcdef" * 2)
    w = QTensor.from_buffer(codes, format, (1, 32), scale=np.ones(1, np.float32), group_size=32)
    return dequantize(w, backend="cpu")[0, :16]
