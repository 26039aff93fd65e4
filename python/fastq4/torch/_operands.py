"""Converts between a QTensor and the arguments of a PyTorch custom operator.

An operator takes only tensors and plain values, so a QTensor is passed as uint8 views of its arrays
and a JSON `layout` string. The views may point into a read-only file map. PyTorch has no read-only
tensors, and a write would crash the process, so the views are never parameters or buffers.
"""

from __future__ import annotations

import functools
import json
import os
import weakref
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import _fastq4
from .._core.arrays import Array
from .._core.checks import integer
from .._core.formats import BY_CODE, Scaling
from .._tensor.matrix import PLANES, take_rows
from .._tensor.qtensor import QTensor, wrap
from .._tensor.stored import Header, header_of, planes_of, read_header, restore

OpArguments = tuple[Tensor, Tensor | None, Tensor | None, str]  # data, scales, biases, layout

T = TypeVar("T")


class _WeakTable(Generic[T]):
    """Like `WeakValueDictionary`, but runs no Python code when a value is freed.

    Python discards exceptions in a weak reference's callback, so a Ctrl-C there would be lost.
    """

    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[T]] = {}

    def add(self, key: Hashable, value: T) -> None:
        remove = functools.partial(self._references.pop, key)
        self._references.setdefault(key, weakref.ref(value, remove))

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()


# Finds a layer's QTensor from its operator arguments. A GPU back end caches uploads by array
# object, so building a new QTensor for each call would upload the weights each time.
_qtensors: _WeakTable[QTensor] = _WeakTable()
weights_by_id: _WeakTable[LayerWeights] = _WeakTable()


class LayerWeights:
    """A layer's QTensor `w`, with its operator arguments. `w` is None on the meta device.

    It is immutable, so layers can share one.
    """

    def __init__(self, w: QTensor | None, header: Header, pack: bool) -> None:
        self.w, self.header, self.pack = w, header, pack
        # The id is random, so that one from another process never names these weights.
        self.id = int.from_bytes(os.urandom(8), "little") >> 1
        weights_by_id.add(self.id, self)
        self.arguments: OpArguments
        with torch.inference_mode(False):  # autograd rejects tensors made in inference mode
            if w is None:
                placeholder = torch.empty(0, dtype=torch.uint8, device="meta")
                self.arguments = (placeholder, None, None, json.dumps(header))
            else:
                self.arguments = _arguments_of(w)
                _qtensors.add(_lookup_key(*self.arguments), w)

    @staticmethod
    def of(w: QTensor) -> LayerWeights:
        return LayerWeights(w, header_of(w._matrix, w.shape, w._columns), w.is_packed)

    @property
    def device(self) -> torch.device:
        return self.arguments[0].device

    @property
    def layout(self) -> str:
        return self.arguments[3]

    # A method, because PyTorch 2.7 cannot pass this object to a constant function as an argument.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def export_arguments(self) -> OpArguments:
        """Unpacked arguments for `torch.export`, since a release may change the packed layout."""
        return self._unpacked_arguments

    @functools.cached_property
    def _unpacked_arguments(self) -> OpArguments:
        w = self.w
        if w is None or not w._matrix.packed:
            return self.arguments
        with _disable_current_modes():  # or the first export's fake tensors would be cached
            return _arguments_of(w._with_matrix(w._standard(), is_packed=False))


def _as_tensor(plane: Array) -> Tensor:
    """Views an array as a tensor. The read-only flag is hidden, or `from_numpy` would warn."""
    interface = plane.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=plane)))


def _arguments_of(w: QTensor) -> OpArguments:
    matrix = w._matrix
    tensors = {name: _as_tensor(plane) for name, plane in planes_of(matrix).items()}
    layout = header_of(matrix, w.shape, w._columns)
    if matrix.packed:
        layout["first_packed_row"] = matrix.first_row
    return tensors["data"], tensors.get("scales"), tensors.get("biases"), json.dumps(layout)


def _lookup_key(
    data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> tuple[Any, ...]:
    return layout, *(plane.data_ptr() for plane in (data, scales, biases) if plane is not None)


@functools.lru_cache(1024)
def shape_from_layout(layout: str) -> tuple[int, int]:
    rows, cols = read_header("Linear", json.loads(layout))[1]
    return rows, cols


def qtensor_from(
    data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> QTensor:
    """Returns the QTensor for an operator's arguments.

    That is the layer's own if they are its tensors. If they are copies, as in a loaded exported
    program, their sizes are checked and a new QTensor views them.
    """
    w = _qtensors.get(_lookup_key(data, scales, biases, layout))
    if w is not None:
        return w
    header, given = json.loads(layout), zip(PLANES, (data, scales, biases), strict=True)
    planes = {name: plane.numpy() for name, plane in given if plane is not None}
    if "first_packed_row" not in header:
        matrix, shape, columns = restore("Linear", header, planes)
        return wrap(matrix, shape, columns=columns)
    panel, (rows, cols) = _fastq4.PANEL_ROWS, shape_from_layout(layout)
    first = integer("Linear", "first_packed_row", header["first_packed_row"], 0, panel - 1)
    padded = header | {"shape": [-(-(first + rows) // panel) * panel, cols]}
    matrix, _, columns = restore("Linear", padded, planes)
    matrix = matrix._replace(packed=BY_CODE[matrix.format].scaling is not Scaling.NONE)
    return wrap(take_rows(matrix, first, rows), (rows, cols), is_packed=True, columns=columns)
