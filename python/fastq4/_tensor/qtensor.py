"""QTensor: weights in one of the formats, as views of their bytes."""

from __future__ import annotations

import copyreg
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from .. import _fastq4
from .._core import settings as _settings
from .._core.arrays import Array, Floats, Shape, aligned_empty, lasting_array
from .._core.checks import integer, is_integer, number
from .._core.formats import (
    BFLOAT16_BITS,
    BY_CODE,
    GROUP_SIZES,
    SCALE_TYPES,
    TRAILER_BYTES,
    Format,
    Scaling,
    check_columns,
    find_format,
    type_letter,
)
from .._core.imports import late_import
from .._core.primitives import Matrix
from .buffers import bytes_of, read_shape

_PANEL = _fastq4.PANEL_ROWS
_CHUNK_BYTES = 64 << 20  # Python sees Ctrl-C between chunks


class QTensor:
    """Weights of shape `(..., rows, cols)` in one of `formats()`.

    Make one with `quantize`, `QTensor.from_buffer` or `QTensor.from_affine`. It keeps the memory
    behind it alive, and those bytes must not change once it has been used.
    """

    __module__ = "fastq4"
    __slots__ = ("__weakref__", "_is_packed", "_matrix", "_shape")
    __array_ufunc__ = None  # so that `a @ w` comes here

    _matrix: Matrix  # every expert's rows, end to end
    _shape: Shape
    _is_packed: bool

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a QTensor with fastq4.quantize, .from_buffer or .from_affine")

    @staticmethod
    def from_buffer(
        data: Any, format: str, shape: Sequence[int], *, scale: float | None = None
    ) -> QTensor:
        """A view of existing bytes: an array, `bytes` or `mmap`, read-only or unaligned too.

        A PyTorch tensor is copied. `scale` stands in for the 32-byte trailer of `i2_s`.
        """
        function = "from_buffer"
        kind = find_format(function, format)
        if kind.scaling is Scaling.GROUP:
            raise ValueError(f"{function}: {kind.name} has three arrays; use QTensor.from_affine")
        if scale is not None and kind.scaling is not Scaling.TENSOR:
            raise ValueError(f"{function}: {kind.name} has no scale for the whole tensor")
        shape = read_shape(function, shape)
        check_columns(function, kind, shape[-1], kind.block_weights)

        flat = bytes_of(function, "data", data)
        rows, row_bytes = math.prod(shape[:-1]), kind.row_bytes(shape[-1])
        size = rows * row_bytes
        has_trailer = kind.scaling is Scaling.TENSOR and (scale is None or flat.size > size)
        if flat.size != size + has_trailer * TRAILER_BYTES:
            trailer = f" and a {TRAILER_BYTES}-byte trailer (or scale=)" if has_trailer else ""
            raise ValueError(
                f"{function}: data has {flat.size} bytes, "
                f"but {kind.name} of shape {shape} has {size}{trailer}"
            )
        scales = None
        if scale is not None:
            scales = np.array(number(function, "scale", scale), np.float32)
        elif has_trailer:
            scales = flat[size : size + 4].view(np.float32).reshape(())
        return assemble(kind, shape, flat[:size].reshape(rows, row_bytes), scales)

    @staticmethod
    def from_affine(
        codes: Any, scales: Any, biases: Any, *, group_size: int = 64, bits: int = 4
    ) -> QTensor:
        """A view of MLX's three arrays, where value = scale * code + bias.

        `codes` is uint32 `(..., rows, cols * bits / 32)`. `scales` and `biases` are
        `(..., rows, cols / group_size)` in float32, float16 or bfloat16; uint16 is bfloat16 bits.
        PyTorch tensors are copied.
        """
        function = "from_affine"
        if integer(function, "bits", bits, 0) not in (4, 8):
            raise ValueError(f"{function}: bits must be 4 or 8, not {bits}")
        kind = find_format(function, f"affine{bits}")
        group_size = read_group_size(function, group_size)
        codes = lasting_array(function, "codes", codes)
        scales = lasting_array(function, "scales", scales)
        biases = lasting_array(function, "biases", biases)
        if codes.dtype != np.uint32:
            raise TypeError(f"{function}: codes must be uint32, not {codes.dtype}")
        if codes.ndim < 2:
            raise ValueError(f"{function}: codes must be (..., rows, words), not {codes.shape}")
        if type_letter(scales.dtype) not in SCALE_TYPES or not scales.dtype.isnative:
            raise TypeError(
                f"{function}: scales must be float32, float16 or bfloat16, not {scales.dtype}"
            )
        if biases.dtype != scales.dtype:
            raise TypeError(f"{function}: biases are {biases.dtype}, but scales {scales.dtype}")

        rows, cols = math.prod(codes.shape[:-1]), codes.shape[-1] * 32 // bits
        check_columns(function, kind, cols, group_size)
        wanted = (*codes.shape[:-1], cols // group_size)
        planes = []
        for name, array in (("scales", scales), ("biases", biases)):
            if array.shape != wanted:
                raise ValueError(
                    f"{function}: {name} has shape {array.shape}, but {cols} columns of {bits} "
                    f"bits in groups of {group_size} need {wanted}"
                )
            flat = bytes_of(function, name, array)
            planes.append(flat.view(array.dtype).reshape(rows, wanted[-1]))
        data = bytes_of(function, "codes", codes).reshape(rows, kind.row_bytes(cols))
        return assemble(kind, (*wanted[:-1], cols), data, planes[0], planes[1], group_size)

    @property
    def shape(self) -> Shape:
        """The logical `(..., rows, cols)`."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def group_size(self) -> int | None:
        """The weights in a block, or in an affine format's group. `None` for dense formats."""
        return self._matrix.group_size or None

    @property
    def is_packed(self) -> bool:
        return self._is_packed

    @property
    def nbytes(self) -> int:
        """The size in memory, with scales and any padding."""
        matrix = self._matrix
        if self._format.scaling is Scaling.TENSOR:
            return int(matrix.data.nbytes) + TRAILER_BYTES
        planes = (matrix.data, matrix.scales, matrix.biases)
        return sum(plane.nbytes for plane in planes if plane is not None)

    @property
    def data(self) -> Array:
        """The standard bytes, uint8 `(..., rows, row_bytes)`: a view, or a copy if packed."""
        return self._standard_plane("data")

    @property
    def scales(self) -> Array | None:
        """An affine format's `(..., rows, groups)` scales, or the 0-d scale of `i2_s`."""
        if self._format.scaling is Scaling.GROUP:
            return self._standard_plane("scales")
        scale: Array | None = self._matrix.scales
        return scale

    @property
    def biases(self) -> Array | None:
        """An affine format's `(..., rows, groups)` biases."""
        return None if self._matrix.biases is None else self._standard_plane("biases")

    @property
    def T(self) -> Transposed:
        """The transpose of a matrix, for `x @ w.T`. Nothing is copied."""
        if self.ndim != 2:
            raise ValueError(f"QTensor.T: needs a matrix, not a stack of shape {self.shape}")
        return Transposed(self)

    def pack(self) -> QTensor:
        """A lossless copy in the layout that the CPU kernels read fastest."""
        if self._format.scaling is not Scaling.NONE:
            return wrap(relayout(self._matrix, packed=True), self._shape, is_packed=True)
        data = aligned_empty(
            self._matrix.data.shape, np.uint8
        )  # dense rows are fastest as they are
        data[...] = self._matrix.data
        return wrap(self._matrix._replace(data=data), self._shape, is_packed=True)

    @property
    def _format(self) -> Format:
        return BY_CODE[self._matrix.format]

    def _standard(self) -> Matrix:
        return relayout(self._matrix, packed=False) if self._matrix.packed else self._matrix

    def _standard_plane(self, name: str) -> Array:
        plane: Array = getattr(self._standard(), name)
        return plane.reshape(*self._shape[:-1], plane.shape[-1])

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator[QTensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> QTensor:
        """Views: `w[e]` is one expert of a stack, and `w[a:b]` a range of the first axis."""
        shape, first = self._shape, 0
        keys = list(key) if isinstance(key, tuple) else [key]
        if keys and keys[-1] is ...:
            keys.pop()
        if len(keys) > len(shape):
            raise IndexError(f"QTensor: {len(keys)} indices are too many for shape {shape}")
        for place, part in enumerate(keys):
            rows_in_each = math.prod(shape[1:-1])
            if isinstance(part, slice):
                start, stop, step = part.indices(shape[0])
                if step != 1 or not all(map(_is_everything, keys[place + 1 :])):
                    raise ValueError("QTensor: only one range of whole rows, step 1, is a view")
                shape, first = (max(stop - start, 0), *shape[1:]), first + start * rows_in_each
                break
            if len(shape) == 2 or not is_integer(part):
                raise TypeError(
                    "QTensor: take an expert of a stack with w[e] and rows with w[a:b]; "
                    "fastq4.dequantize(w, rows) looks up any rows as floats"
                )
            index = operator.index(part)
            if not -shape[0] <= index < shape[0]:
                raise IndexError(f"QTensor: index {index} is outside a stack of {shape[0]}")
            shape, first = shape[1:], first + index % shape[0] * rows_in_each
        matrix = take_rows(self._matrix, first, math.prod(shape[:-1]))
        return wrap(matrix, shape, self._is_packed)

    def __matmul__(self, x: ArrayLike) -> Floats:
        return _at(self, x)

    def __rmatmul__(self, a: ArrayLike) -> Floats:
        return _at(a, self)

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("a QTensor is not an array; fastq4.dequantize(w) gives its values")

    def __copy__(self) -> QTensor:
        return wrap(self._matrix, self._shape, self._is_packed)

    def __deepcopy__(self, memo: object) -> QTensor:
        return wrap(_storage().copied(self._matrix), self._shape, self._is_packed)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = _storage().pickled_state(self, operator.index(protocol))
        return copyreg.__newobj__, (QTensor,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        w = _storage().unpickled(state)
        self._matrix, self._shape, self._is_packed = w._matrix, w._shape, w._is_packed

    def __repr__(self) -> str:
        group = f", group_size={self.group_size}" if self._format.scaling is Scaling.GROUP else ""
        packed = ", packed" if self._is_packed else ""
        return f"QTensor({self.format}, shape={self.shape}{group}{packed})"


class Transposed:
    """`w.T`, which any product accepts as weights."""

    __slots__ = ("T",)
    __array_ufunc__ = None
    __array__ = QTensor.__array__
    ndim = 2

    def __init__(self, tensor: QTensor) -> None:
        self.T = tensor

    @property
    def shape(self) -> Shape:
        return self.T.shape[::-1]

    def __matmul__(self, x: ArrayLike) -> Floats:
        return _at(self, x)

    def __rmatmul__(self, a: ArrayLike) -> Floats:
        return _at(a, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.T, "T")

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def _storage() -> Any:
    with late_import():
        from . import stored as _stored

    return _stored


def _is_everything(key: object) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _at(left: object, right: object) -> Floats:
    from .._ops.products import at_operator  # which needs this module

    return at_operator(left, right)


def wrap(matrix: Matrix, shape: Shape, is_packed: bool = False) -> QTensor:
    tensor = object.__new__(QTensor)
    tensor._matrix, tensor._shape, tensor._is_packed = matrix, shape, is_packed
    return tensor


def assemble(
    format: Format,
    shape: Shape,
    data: Array,
    scales: Array | None = None,
    biases: Array | None = None,
    group_size: int = 0,
) -> QTensor:
    """A tensor in the standard layout, from arrays that have one row for each of its rows."""
    if format.scaling in (Scaling.BLOCK, Scaling.TENSOR):
        group_size = format.block_weights
    if scales is not None and biases is not None and scales.dtype == BFLOAT16_BITS:
        scales, biases = scales.view(np.uint16), biases.view(np.uint16)
    scale_type = 0 if scales is None else SCALE_TYPES[scales.dtype.char]
    rows, row_bytes = data.shape
    layout = (format.code, False, 0, rows, shape[-1], row_bytes, group_size, scale_type)
    return wrap(Matrix(*layout, data, scales, biases), shape)


def take_rows(matrix: Matrix, first: int, count: int) -> Matrix:
    """A view of some rows. If packed, it holds the whole panels that they lie in."""
    unit = _PANEL if matrix.packed else 1
    first += matrix.first_row
    kept = slice(first - first % unit, -(-(first + count) // unit) * unit)
    view = matrix._replace(first_row=first % unit, rows=count, data=matrix.data[kept])
    if matrix.biases is None:
        return view
    return view._replace(scales=matrix.scales[kept], biases=matrix.biases[kept])


def row_chunks(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """(first, count) for stretches of whole panels."""
    step = max(_CHUNK_BYTES // max(row_bytes, 1) // _PANEL, 1) * _PANEL
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


def relayout(source: Matrix, *, packed: bool) -> Matrix:
    def plane_like(plane: Array) -> Array:
        rows = -(-source.rows // _PANEL) * _PANEL if packed else source.rows
        made = aligned_empty((rows, plane.shape[1]), plane.dtype)
        made[-_PANEL:] = 0  # the padding
        return made

    if not isinstance(source.data, np.ndarray):
        raise TypeError("QTensor: repacking cannot be traced; do it outside the compiled function")
    target = source._replace(packed=packed, first_row=0, data=plane_like(source.data))
    if source.biases is not None:
        target = target._replace(scales=plane_like(source.scales), biases=plane_like(source.biases))
    elif source.scales is not None:
        target = target._replace(scales=source.scales.copy())  # or it would pin the source's memory
    for chunk in row_chunks(source.rows, source.row_bytes):
        _fastq4.repack(take_rows(source, *chunk), take_rows(target, *chunk), _settings.current())
    return target


def read_group_size(function: str, group_size: object) -> int:
    size = integer(function, "group_size", group_size, 0)
    if size not in GROUP_SIZES:
        raise ValueError(f"{function}: group_size must be 32, 64 or 128, not {size}")
    return size
