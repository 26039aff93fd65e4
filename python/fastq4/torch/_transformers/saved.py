"""How `save_pretrained` stores a layer: one uint8 vector, under the name of its float weight.

    8 bytes     the length of the header, little-endian
    the header  JSON: the stored form's header, and under "planes" the size of each array
    the arrays  the standard bytes

Every later release must read this. transformers' loader takes the vector for the weight, and
anything that expects floats finds the wrong shape.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.arrays import Array
from ..._tensor.matrix import PLANES
from ..._tensor.qtensor import QTensor, wrap
from ..._tensor.stored import restore
from .._experts import Stack
from .._layer import FrozenLayer
from .._state_dict import parse_header

_LENGTH_BYTES = 8
_ALIGNMENT = 64


def weight_name(name: str, layer: FrozenLayer) -> str:
    return f"{name}_proj" if isinstance(layer, Stack) else f"{name}.weight"


def state_dict_to_save(model: nn.Module, ties: Mapping[str, str]) -> dict[str, Tensor]:
    """Leaves out each layer that still shares the weights of the one that `ties` names for it."""
    state = model.state_dict()
    modules = model.named_modules(remove_duplicate=False)
    layers = {weight_name(n, m): (n, m) for n, m in modules if isinstance(m, FrozenLayer)}
    for key, (name, layer) in layers.items():
        del state[f"{name}.weight_header"]
        planes = {p: state.pop(k) for p in PLANES if (k := f"{name}.weight_{p}") in state}
        source = layers.get(ties.get(key, ""))
        if source is None or source[1]._weights is not layer._weights:
            sizes = {part: plane.numel() for part, plane in planes.items()}
            text = json.dumps(layer._weights.header | {"planes": sizes}).encode()
            text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
            start = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            parts = torch.frombuffer(start, dtype=torch.uint8), *map(torch.ravel, planes.values())
            state[key] = torch.cat(parts)
    return state


def read_vector(name: str, vector: Array) -> QTensor:
    """Views a saved layer as a matrix."""
    end = _LENGTH_BYTES + int.from_bytes(vector[:_LENGTH_BYTES].tobytes(), "little")
    header = parse_header(name, vector[_LENGTH_BYTES:end].tobytes())
    sizes = header.pop("planes", None)
    if not isinstance(sizes, dict) or not all(type(size) is int for size in sizes.values()):
        raise ValueError(f"{name}: its header is missing or damaged")
    planes = {}
    for part, size in sizes.items():
        planes[part], end = vector[end : end + size], end + size
    return _restore(name, header, planes)


def read_entries(name: str, tensors: Mapping[str, Any]) -> QTensor:
    """Views the entries of the layer `name` in a state dict as a matrix."""
    planes = {part: tensors.get(f"{name}.weight_{part}") for part in PLANES}
    return _restore(
        name, parse_header(name, np.asarray(tensors[f"{name}.weight_header"]).tobytes()), planes
    )


def _restore(name: str, header: dict[str, Any], planes: Mapping[str, Any]) -> QTensor:
    matrix, shape, columns = restore(name, header, planes)
    return wrap(matrix, shape, columns=columns)
