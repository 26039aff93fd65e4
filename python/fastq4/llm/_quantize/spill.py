"""Keeps finished matrices in a temporary file, so that they take no memory."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ... import QTensor
from ..._files.mapping import map_stream
from ..._tensor.matrix import row_planes
from ..._tensor.qtensor import wrap
from .source import Slot

_ALIGNMENT = 64


class Spill:
    """`stream` is an empty temporary file in `folder`."""

    def __init__(self, folder: Path, stream: BinaryIO) -> None:
        self._folder, self._stream = folder, stream
        self._entries: dict[Slot, tuple[Any, dict[str, Any]]] = {}

    def put(self, slot: Slot, w: QTensor) -> None:
        places = {}
        for name, plane in row_planes(w._matrix).items():
            places[name] = (plane.shape, plane.dtype, self._stream.tell())
            self._stream.write(np.ascontiguousarray(plane).data)
            self._stream.write(bytes(-plane.nbytes % _ALIGNMENT))
        nothing: dict[str, Any] = dict.fromkeys(places)
        self._entries[slot] = (w._matrix._replace(**nothing), places)

    def tensors(self) -> dict[Slot, QTensor]:
        """Views of the file, once every matrix is in it."""
        self._stream.flush()
        data, tensors = map_stream(self._folder, self._stream), {}
        for slot, (matrix, places) in self._entries.items():
            planes = {
                name: np.ndarray(shape, dtype, data, offset)
                for name, (shape, dtype, offset) in places.items()
            }
            tensors[slot] = wrap(matrix._replace(**planes), slot.shape)
        return tensors
