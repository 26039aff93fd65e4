"""A QTensor as the arguments of a PyTorch operation, which can only be tensors and plain values.

The tensors are uint8 views of its arrays, and a string describes them. They may lie in a read-only
mapping, which PyTorch cannot express, so they are never parameters or buffers: whatever wrote to
one would crash the process.
"""

import functools
import json
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _fastq4
from .._core.arrays import Array
from .._core.checks import integer
from .._core.formats import Scaling
from .._tensor.qtensor import QTensor, take_rows, wrap
from .._tensor.stored import PLANES, Header, header_of, planes_of, read_header, restore

Arguments = tuple[Tensor, Tensor | None, Tensor | None, str]  # data, scales, biases, layout

# A GPU keeps weights for as long as their arrays live, so each call must find the same QTensor.
_known: "weakref.WeakValueDictionary[tuple[Any, ...], QTensor]" = weakref.WeakValueDictionary()


class Operands:
    """Never changed, so layers may share one. `w` is None on the meta device."""

    def __init__(self, w: QTensor | None, header: Header, pack: bool) -> None:
        self.w, self.header, self.pack = w, header, pack
        self.arguments: Arguments
        with torch.inference_mode(False):  # a model loaded in that mode may be trained later
            if w is None:
                nothing = torch.empty(0, dtype=torch.uint8, device="meta")
                self.arguments = (nothing, None, None, json.dumps(header))
            else:
                self.arguments = _arguments_of(w)
                _known.setdefault(_identity(*self.arguments), w)

    @staticmethod
    def of(w: QTensor) -> "Operands":
        return Operands(w, header_of(w), w.is_packed)

    @property
    def device(self) -> torch.device:
        return self.arguments[0].device

    @functools.cached_property
    def portable(self) -> Arguments:
        """For a graph that may be saved, since the packed layout is never stored."""
        w = self.w
        if w is None or not w._matrix.packed:
            return self.arguments
        return _arguments_of(wrap(w._standard(), w.shape))


def _as_tensor(plane: Array) -> Tensor:
    """`from_numpy` warns about read-only memory, so it is shown a view without that flag."""
    interface = plane.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=plane)))


def _arguments_of(w: QTensor) -> Arguments:
    matrix = w._matrix
    tensors = {name: _as_tensor(plane) for name, plane in planes_of(matrix).items()}
    layout = header_of(w) | ({"first_packed_row": matrix.first_row} if matrix.packed else {})
    return tensors["data"], tensors.get("scales"), tensors.get("biases"), json.dumps(layout)


def _identity(
    data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> tuple[Any, ...]:
    return layout, *(plane.data_ptr() for plane in (data, scales, biases) if plane is not None)


@functools.lru_cache(1024)
def shape_in(layout: str) -> tuple[int, int]:
    rows, cols = read_header("Linear", json.loads(layout))[1]
    return rows, cols


def tensor_from(data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str) -> QTensor:
    """The layer's own QTensor or, for copies such as an exported program's, a checked view."""
    w = _known.get(_identity(data, scales, biases, layout))
    if w is not None:
        return w
    header, given = json.loads(layout), zip(PLANES, (data, scales, biases), strict=True)
    planes = {name: plane.numpy() for name, plane in given if plane is not None}
    if "first_packed_row" not in header:
        return restore("Linear", header, planes)
    panel, (rows, cols) = _fastq4.PANEL_ROWS, shape_in(layout)
    first = integer("Linear", "first_packed_row", header["first_packed_row"], 0, panel - 1)
    panels = restore(
        "Linear", header | {"shape": [-(-(first + rows) // panel) * panel, cols]}, planes
    )
    matrix = panels._matrix._replace(packed=panels._format.scaling is not Scaling.NONE)
    return wrap(take_rows(matrix, first, rows), (rows, cols), is_packed=True)
