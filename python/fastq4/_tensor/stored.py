"""The stored form of a QTensor, in pickles and state dicts: a header and the standard bytes.

Every later release must read what this one writes. Add a version rather than change one.
Version 2 adds a column order and input scales to the header. Weights that have neither are still
written as version 1, which earlier releases read.
"""

import contextlib
import importlib
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape
from .._core.checks import choice
from .._core.formats import BY_CODE, Format, Scaling, check_columns, find_format
from .._core.primitives import BF16, F16, F32, Matrix
from .buffers import bytes_of, read_group_size, read_shape
from .columns import Columns, header_fields, read_header_fields
from .matrix import PLANES, standard_matrix

Header = dict[str, Any]  # must be valid JSON

VERSION = 2
_SCALE_NAMES = {F32: "float32", F16: "float16", BF16: "bfloat16"}
_SCALE_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


def header_of(matrix: Matrix, shape: Shape, columns: Columns | None) -> Header:
    format = BY_CODE[matrix.format]
    header: Header = {"version": 1, "format": format.name, "shape": list(shape)}
    if columns:
        header |= {"version": 2, **header_fields(columns)}
    if format.scaling is Scaling.GROUP:
        header |= {"group_size": matrix.group_size, "scale_type": _SCALE_NAMES[matrix.scale_type]}
    elif format.has_factors and matrix.scales is not None:
        header["row_factors"] = True
    return header


def planes_of(matrix: Matrix) -> dict[str, Array]:
    """The matrix's arrays by name, viewed as uint8, in the layout that they have."""
    arrays = ((name, getattr(matrix, name)) for name in PLANES)
    return {name: np.atleast_1d(a).view(np.uint8) for name, a in arrays if a is not None}


def read_header(function: str, header: Mapping[str, Any]) -> tuple[Format, Shape]:
    version = header.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{function}: the weights were stored as version {version}, but this fastq4 reads "
            f"up to version {VERSION}; upgrade fastq4"
        )
    if version not in range(1, VERSION + 1):
        raise ValueError(f"{function}: the stored weights have no known version: {version!r}")
    return find_format(function, header.get("format")), read_shape(function, header.get("shape"))


def restore(
    function: str, header: Mapping[str, Any], planes: Mapping[str, Any]
) -> tuple[Matrix, Shape, Columns | None]:
    """Checks the sizes of `planes`, which are buffers of any shape, and views them as a matrix."""
    kind, shape = read_header(function, header)
    rows, cols = math.prod(shape[:-1]), shape[-1]
    columns = read_header_fields(function, header, cols)
    if columns and columns.order is not None:
        cols = columns.order.size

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

    has_groups = kind.scaling is Scaling.GROUP
    group_size = read_group_size(function, header.get("group_size")) if has_groups else 0
    check_columns(function, kind, cols, group_size or kind.block_weights)
    data = plane("data", np.uint8, rows, kind.row_bytes(cols))
    scales = biases = None
    if kind.has_biases:
        dtype = choice(function, "scale_type", header.get("scale_type"), _SCALE_DTYPES)
        scales, biases = (plane(name, dtype, rows, cols // group_size) for name in PLANES[1:])
    elif has_groups:
        scales = plane("scales", np.float32, rows, cols // group_size)
    elif kind.has_factors and header.get("row_factors"):
        scales = plane("scales", np.float32, rows, 2)
    elif kind.scaling is Scaling.TENSOR:
        scales = plane("scales", np.float32)
    return standard_matrix(kind, cols, data, scales, biases, group_size), shape, columns


def pickled_state(
    matrix: Matrix, shape: Shape, columns: Columns | None, pack: bool, protocol: int
) -> dict[str, Any]:
    """The state of an in-place matrix. It has only built-in types, to load under any NumPy."""
    as_buffer: Any = pickle.PickleBuffer if protocol >= 5 else np.ndarray.tobytes
    state = header_of(matrix, shape, columns) | {"pack": pack}
    if matrix.scales is not None and matrix.scales.dtype.char == "E":
        state["ml_dtypes"] = True
    return state | {name: as_buffer(a.reshape(-1)) for name, a in planes_of(matrix).items()}


def unpickled(state: Mapping[str, Any]) -> tuple[Matrix, Shape, Columns | None]:
    matrix, shape, columns = restore("unpickling a QTensor", state, state)
    if state.get("ml_dtypes"):
        with contextlib.suppress(ImportError):  # without it, the scales stay uint16
            dtype = importlib.import_module("ml_dtypes").bfloat16
            scales, biases = matrix.scales.view(dtype), matrix.biases.view(dtype)
            matrix = matrix._replace(scales=scales, biases=biases)
    return matrix, shape, columns
