"""The stored form of a QTensor, in pickles and state dicts: a header and the standard bytes.

Every later release must read what this one writes. Add a version rather than change one.
"""

import contextlib
import importlib
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape, aligned_copy
from .._core.checks import choice
from .._core.formats import Format, Scaling, check_columns, find_format
from .._core.primitives import BF16, F16, F32, Matrix
from .buffers import bytes_of, read_shape
from .qtensor import QTensor, assemble, read_group_size

Header = dict[str, Any]  # only what JSON can hold

VERSION = 1
PLANES = ("data", "scales", "biases")
_SCALE_NAMES = {F32: "float32", F16: "float16", BF16: "bfloat16"}
_SCALE_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


def header_of(w: QTensor) -> Header:
    header: Header = {"version": VERSION, "format": w.format, "shape": list(w.shape)}
    if w._format.scaling is Scaling.GROUP:
        header |= {"group_size": w.group_size, "scale_type": _SCALE_NAMES[w._matrix.scale_type]}
    return header


def planes_of(matrix: Matrix) -> dict[str, Array]:
    """uint8 views of the arrays that the matrix has, in whichever layout it is."""
    arrays = ((name, getattr(matrix, name)) for name in PLANES)
    return {name: np.atleast_1d(a).view(np.uint8) for name, a in arrays if a is not None}


def read_header(function: str, header: Mapping[str, Any]) -> tuple[Format, Shape]:
    version = header.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{function}: the weights were stored as version {version}, but this fastq4 reads "
            f"up to version {VERSION}; upgrade fastq4"
        )
    if version != VERSION:
        raise ValueError(f"{function}: the stored weights have no known version: {version!r}")
    return find_format(function, header.get("format")), read_shape(function, header.get("shape"))


def restore(function: str, header: Mapping[str, Any], planes: Mapping[str, Any]) -> QTensor:
    """A view of `planes`, which are buffers of any shape, once their sizes have been checked."""
    kind, shape = read_header(function, header)
    rows, cols = math.prod(shape[:-1]), shape[-1]

    def plane(name: str, dtype: Any, *lengths: int) -> Array:
        if planes.get(name) is None:
            raise ValueError(f"{function}: {kind.name} needs {name}, but there is none")
        flat = bytes_of(function, name, planes[name])
        size = math.prod(lengths) * np.dtype(dtype).itemsize
        if flat.size != size:
            raise ValueError(
                f"{function}: {name} has {flat.size} bytes, "
                f"but {kind.name} of shape {shape} has {size}"
            )
        return flat.view(dtype).reshape(lengths)

    is_affine = kind.scaling is Scaling.GROUP
    group_size = read_group_size(function, header.get("group_size")) if is_affine else 0
    check_columns(function, kind, cols, group_size or kind.block_weights)
    data = plane("data", np.uint8, rows, kind.row_bytes(cols))
    scales = biases = None
    if is_affine:
        dtype = choice(function, "scale_type", header.get("scale_type"), _SCALE_DTYPES)
        scales, biases = (plane(name, dtype, rows, cols // group_size) for name in PLANES[1:])
    elif kind.scaling is Scaling.TENSOR:
        scales = plane("scales", np.float32)
    return assemble(kind, shape, data, scales, biases, group_size)


def copied(matrix: Matrix) -> Matrix:
    """The same layout, in memory of its own."""
    copies: dict[str, Any] = {}
    for name in PLANES:
        if (plane := getattr(matrix, name)) is not None:
            copies[name] = aligned_copy(plane)
    return matrix._replace(**copies)


def pickled_state(w: QTensor, protocol: int) -> dict[str, Any]:
    """Built-in types only, so that it loads under any version of NumPy."""
    as_buffer: Any = pickle.PickleBuffer if protocol >= 5 else np.ndarray.tobytes
    matrix = w._standard()
    state = header_of(w) | {"pack": w.is_packed}
    if matrix.scales is not None and matrix.scales.dtype.char == "E":
        state["ml_dtypes"] = True
    return state | {name: as_buffer(a.reshape(-1)) for name, a in planes_of(matrix).items()}


def unpickled(state: Mapping[str, Any]) -> QTensor:
    w = restore("unpickling a QTensor", state, state)
    if state.get("ml_dtypes"):
        with contextlib.suppress(ImportError):  # the scales then stay as bits
            dtype, matrix = importlib.import_module("ml_dtypes").bfloat16, w._matrix
            scales, biases = matrix.scales.view(dtype), matrix.biases.view(dtype)
            w._matrix = matrix._replace(scales=scales, biases=biases)
    return w.pack() if state.get("pack") else w
