"""QTensor: a view of quantized weights, with their format and shape."""

from __future__ import annotations

import copyreg
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Array, Floats, Shape, array_to_keep
from .._core.checks import integer, is_integer, number
from .._core.formats import (
    AFFINE_BITS,
    BY_CODE,
    SCALE_TYPES,
    TRAILER_BYTES,
    Format,
    Scaling,
    check_columns,
    find_format,
    type_letter,
)
from .._core.primitives import Matrix
from .buffers import (
    bytes_of,
    optional_group_size,
    read_group_scales,
    read_group_size,
    read_row_factors,
    read_shape,
)
from .columns import Columns
from .matrix import copied, relayout, row_planes, standard_matrix, take_rows
from .stored import pickled_state, unpickled


class MatmulOperand:
    """The base of weights that support `@`. The products are in `_ops`, which sets both methods."""

    __slots__ = ()
    __array_ufunc__ = None  # makes NumPy leave `array @ w` to `__rmatmul__`

    __matmul__: ClassVar[Callable[[Any, ArrayLike], Floats]]
    __rmatmul__: ClassVar[Callable[[Any, ArrayLike], Floats]]

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("a QTensor is not an array; fastq4.dequantize(w) gives its values")


class QTensor(MatmulOperand):
    """Weights of shape `(..., rows, cols)` in one of `formats(readable=True)`.

    Make one with `quantize`, `load`, `QTensor.from_buffer` or `QTensor.from_affine`. It keeps its
    memory alive. Do not change those bytes after using it: a GPU may hold a copy of them.

    `w @ x`, `x @ w.T` and `a @ w` multiply as in NumPy.
    """

    __slots__ = ("__weakref__", "_columns", "_is_packed", "_matrix", "_shape")

    _matrix: Matrix  # a stack's experts are stored one after another, as one matrix
    _shape: Shape
    _is_packed: bool
    _columns: Columns | None  # if set, `_matrix` alone does not give the values

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a QTensor with fastq4.quantize, .from_buffer or .from_affine")

    @staticmethod
    def from_buffer(
        data: Any,
        format: str,
        shape: Sequence[int],
        *,
        scale: ArrayLike | None = None,
        divisor: ArrayLike | None = None,
        group_size: int | None = None,
    ) -> QTensor:
        """Views existing bytes as weights of shape `(..., rows, cols)`, without a copy.

        `data` is an array, `bytes` or `mmap`, and may be read-only or unaligned. A PyTorch tensor
        is copied. Three kinds of format have scales outside their blocks:

        - `nf4` and `fp4` need `scale`, with a float for each `group_size` weights (32, 64 or 128;
          default 64). It is `(..., rows, groups)`, or flat like bitsandbytes' `absmax`.
        - The block scales of `nvfp4` are multiplied by `scale` and divided by `divisor`. Each is
          optional, and has one value for the tensor, for each matrix of a stack, or for each row.
        - For `i2_s`, `scale` can replace the 32-byte trailer that holds the scale.
        """
        function = "from_buffer"
        kind = find_format(function, format)
        if kind.has_biases:
            raise ValueError(f"{function}: {kind.name} has three arrays; use QTensor.from_affine")
        if scale is not None and kind.scaling <= Scaling.BLOCK and not kind.has_factors:
            raise ValueError(f"{function}: {kind.name} has no scale for the whole tensor")
        if divisor is not None and not kind.has_factors:
            raise ValueError(f"{function}: divisor is for nvfp4, not {kind.name}")
        group_size = optional_group_size(function, kind, group_size)
        shape = read_shape(function, shape)
        check_columns(function, kind, shape[-1], group_size or kind.block_weights)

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
        if group_size:
            scales = read_group_scales(function, scale, shape, group_size)
        elif kind.has_factors:
            scales = read_row_factors(function, scale, divisor, shape)
        elif scale is not None:
            scales = np.array(number(function, "scale", scale), np.float32)
        elif has_trailer:
            scales = flat[size : size + 4].view(np.float32).reshape(())
        data = flat[:size].reshape(rows, row_bytes)
        return wrap(standard_matrix(kind, shape[-1], data, scales, None, group_size), shape)

    @staticmethod
    def from_affine(
        codes: Any, scales: Any, biases: Any, *, group_size: int = 64, bits: int = 4
    ) -> QTensor:
        """Views MLX's three arrays as weights, where value = scale * code + bias.

        `codes` is uint32 `(..., rows, cols * bits / 32)`. `scales` and `biases` are
        `(..., rows, cols / group_size)` in float32, float16 or bfloat16. uint16 is read as the
        bits of bfloat16. PyTorch tensors are copied.
        """
        function = "from_affine"
        if integer(function, "bits", bits, 0) not in AFFINE_BITS:
            raise ValueError(f"{function}: bits must be 2, 3, 4, 5, 6 or 8, not {bits}")
        kind = find_format(function, f"affine{bits}")
        group_size = read_group_size(function, group_size)
        codes = array_to_keep(function, "codes", codes)
        scales = array_to_keep(function, "scales", scales)
        biases = array_to_keep(function, "biases", biases)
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

        if codes.shape[-1] % (bits // math.gcd(bits, 32)):
            raise ValueError(
                f"{function}: rows of {codes.shape[-1]} words end inside a {bits}-bit code"
            )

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
        matrix = standard_matrix(kind, cols, data, planes[0], planes[1], group_size)
        return wrap(matrix, (*wanted[:-1], cols))

    @property
    def shape(self) -> Shape:
        """The logical `(..., rows, cols)`."""
        return self._shape

    @property
    def ndim(self) -> int:
        """2 for a matrix, and more for a stack of matrices."""
        return len(self._shape)

    @property
    def format(self) -> str:
        """The format's name, as in `formats(readable=True)`."""
        return self._format.name

    @property
    def group_size(self) -> int | None:
        """The number of weights in a block or a group of scales, or `None` for a float format."""
        return self._matrix.group_size or None

    @property
    def is_packed(self) -> bool:
        """Whether it is in the layout that `pack` gives."""
        return self._is_packed

    @property
    def nbytes(self) -> int:
        """The size in bytes, including scales and any padding."""
        matrix = self._matrix
        if self._format.scaling is Scaling.TENSOR:
            return int(matrix.data.nbytes) + TRAILER_BYTES
        planes = (matrix.data, matrix.scales, matrix.biases, *(self._columns or ()))
        return sum(plane.nbytes for plane in planes if plane is not None)

    @property
    def data(self) -> Array:
        """The standard bytes, uint8 `(..., rows, row_bytes)`: a view, or a copy if packed."""
        if self._columns:  # whoever read them, such as the C API, would get other weights
            raise ValueError(
                "QTensor.data: these weights have a column order or input scales, which their "
                "bytes do not hold; use w.stored.data, with w.column_order and w.input_scales"
            )
        return self._standard_plane("data")

    @property
    def scales(self) -> Array | None:
        """The scales that are stored outside the blocks, if there are any.

        They are `(..., rows, groups)` in the affine formats, `nf4` and `fp4`, and 0-d in `i2_s`.
        In `nvfp4` they are `(..., rows, 2)`: each row's `scale` and `divisor` from `from_buffer`.
        """
        if "scales" in row_planes(self._matrix):
            return self._standard_plane("scales")
        scale: Array | None = self._matrix.scales
        return scale

    @property
    def biases(self) -> Array | None:
        """An affine format's `(..., rows, groups)` biases."""
        return None if self._matrix.biases is None else self._standard_plane("biases")

    @property
    def column_order(self) -> Array | None:
        """For each column of `stored`, which of these weights' columns it is, or -1 for padding."""
        return self._columns.order if self._columns else None

    @property
    def input_scales(self) -> Array | None:
        """The `(cols,)` factors by which each column's stored values are multiplied."""
        return self._columns.scales if self._columns else None

    @property
    def stored(self) -> QTensor:
        """A view of the weights as they are stored, without `column_order` and `input_scales`."""
        if self._columns is None:
            return self
        return wrap(self._matrix, (*self._shape[:-1], self._matrix.cols), self._is_packed)

    @property
    def T(self) -> Transposed:
        """The transpose of a matrix, for `x @ w.T`. Nothing is copied."""
        if self.ndim != 2:
            raise ValueError(f"QTensor.T: needs a matrix, not a stack of shape {self.shape}")
        return Transposed(self)

    def pack(self) -> QTensor:
        """A lossless copy in the layout that the CPU kernels read fastest."""
        if self._format.scaling is not Scaling.NONE:
            return self._with_matrix(relayout(self._matrix, packed=True), is_packed=True)
        # Float rows are already in their fastest order, so they are only aligned.
        return self._with_matrix(copied(self._matrix), is_packed=True)

    def _with_matrix(self, matrix: Matrix, *, is_packed: bool) -> QTensor:
        """The same weights, in other memory or another layout."""
        return wrap(matrix, self._shape, is_packed, self._columns)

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
        """Returns a view: `w[e]` is one expert of a stack, and `w[a:b]` slices the first axis."""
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
                if step != 1 or not all(map(_is_full_slice, keys[place + 1 :])):
                    raise ValueError(
                        "QTensor: only a range of whole rows, with step 1, can be sliced"
                    )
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
        return wrap(matrix, shape, self._is_packed, self._columns)

    def __copy__(self) -> QTensor:
        return self._with_matrix(self._matrix, is_packed=self._is_packed)

    def __deepcopy__(self, memo: object) -> QTensor:
        return self._with_matrix(copied(self._matrix), is_packed=self._is_packed)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        state = pickled_state(
            self._standard(), self._shape, self._columns, self._is_packed, operator.index(protocol)
        )
        return copyreg.__newobj__, (QTensor,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._matrix, self._shape, self._columns = unpickled(state)
        self._is_packed = bool(state.get("pack"))
        if self._is_packed:
            self._matrix = self.pack()._matrix

    def __repr__(self) -> str:
        group = f", group_size={self.group_size}" if self._format.scaling is Scaling.GROUP else ""
        packed = ", packed" if self._is_packed else ""
        order = ", with a column order" if self.column_order is not None else ""
        scales = ", with input scales" if self.input_scales is not None else ""
        return f"QTensor({self.format}, shape={self.shape}{group}{order}{scales}{packed})"


class Transposed(MatmulOperand):
    """`w.T`, which any product accepts as weights."""

    __slots__ = ("T",)
    ndim = 2

    def __init__(self, tensor: QTensor) -> None:
        self.T = tensor

    @property
    def shape(self) -> Shape:
        return self.T.shape[::-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.T, "T")

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def _is_full_slice(key: object) -> bool:
    return isinstance(key, slice) and key == slice(None)


def wrap(
    matrix: Matrix, shape: Shape, is_packed: bool = False, columns: Columns | None = None
) -> QTensor:
    """Makes a QTensor from a matrix that has already been checked."""
    tensor = object.__new__(QTensor)
    tensor._matrix, tensor._shape, tensor._is_packed = matrix, shape, is_packed
    tensor._columns = columns
    return tensor
