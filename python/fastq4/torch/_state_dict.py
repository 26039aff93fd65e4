"""Converts a layer's quantized weights to and from state dict entries.

All entries are uint8 tensors, which every file format can store and `.half()` does not convert.
`weight_header` is JSON: the header defined in _tensor/stored.py. `weight_data` holds the standard
bytes, as do `weight_scales` and `weight_biases` in formats that store those separately.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._tensor.matrix import PLANES, copied
from .._tensor.qtensor import wrap
from .._tensor.stored import Header, planes_of, read_header, restore
from ._operands import LayerWeights

_PARTS = ("header", *PLANES)
KEYS = tuple(f"weight_{part}" for part in _PARTS)


def entries_of(weights: LayerWeights) -> dict[str, Tensor]:
    """Returns copies, because users write to state dicts. A meta layer has only its header."""
    text = bytearray(json.dumps(weights.header).encode())
    entries = {"weight_header": torch.frombuffer(text, dtype=torch.uint8)}
    if weights.w is not None:
        matrix = weights.w._standard() if weights.w._matrix.packed else copied(weights.w._matrix)
        entries |= {f"weight_{name}": torch.from_numpy(a) for name, a in planes_of(matrix).items()}
    return entries


def _describe(header: Header) -> str:
    groups = f" in groups of {header['group_size']}" if "group_size" in header else ""
    return f"{header['format']}{groups} of shape {tuple(header['shape'])}"


def parse_header(name: str, text: bytes) -> Header:
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"{name}: its header is missing or damaged") from None


def read_entries(name: str, entries: Mapping[str, Any], like: LayerWeights) -> LayerWeights:
    """Copies the entries into new weights. Their format and shape must be those of `like`."""
    planes = {}
    for part, key in zip(_PARTS, KEYS, strict=True):
        if key in entries:
            value = entries[key]
            if not isinstance(value, Tensor) or value.dtype != torch.uint8:
                found = value.dtype if isinstance(value, Tensor) else type(value).__name__
                raise TypeError(f"{name}: its {part} must be a uint8 tensor, not {found}")
            if value.is_meta:
                raise ValueError(f"{name}: its {part} is on the meta device")
            planes[part] = value.contiguous().numpy(force=True)
    header = parse_header(name, planes["header"].tobytes() if "header" in planes else b"")
    read_header(name, header)
    if _describe(header) != _describe(like.header):
        raise ValueError(
            f"{name}: the state dict has {_describe(header)}, "
            f"but the layer has {_describe(like.header)}"
        )
    matrix, shape, columns = restore(name, header, planes)
    w = wrap(matrix if like.pack else copied(matrix), shape, columns=columns)
    return LayerWeights.of(w.pack() if like.pack else w)
