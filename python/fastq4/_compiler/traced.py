"""Traced values: the stand-ins for arrays that a function sees while it is being compiled."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from .._core.arrays import INT64, Array, Shape
from .._ops.at_operator import at_operator
from .._ops.call import begin
from .._ops.elementwise import add, multiply, scale

# The values of one call, by slot: its flattened arguments, then whatever is derived from them.
Inputs = list[Any]
Fetch = Callable[[Inputs], Array]


@dataclass(eq=False)
class Buffer:
    """Memory that a program uses. A step writes it, or `fetch` provides it before each run."""

    nbytes: int
    fetch: Fetch | None = None
    slot: int = 0  # where the call's inputs keep the fetched array
    needs: tuple[Buffer, ...] = ()  # the buffers that `fetch` reads
    is_aligned: bool = True
    is_stale: bool = False  # the function has replaced it in place, as with +=


class Buffers:
    """Creates the traced values of one trace."""

    def __init__(self, argument_count: int) -> None:
        self.slot_count = argument_count
        self._fetched: list[Buffer] = []  # each comes after those that it needs

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def new(self, shape: Shape, dtype: np.dtype[Any]) -> Traced:
        """A value that a step will write."""
        return Traced(self, Buffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    def fetched(
        self,
        fetch: Fetch,
        shape: Shape,
        dtype: np.dtype[Any],
        needs: Iterable[object] = (),
        *,
        strides: Shape | None = None,
        is_aligned: bool = True,
    ) -> Traced:
        """A value that `fetch` provides before each run, from the arguments and from `needs`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if strides is not None:
            nbytes = byte_span(shape, strides, dtype)
        buffer = Buffer(nbytes, fetch, self.new_slot(), (*buffers_in(needs),), is_aligned)
        self._fetched.append(buffer)
        return Traced(self, buffer, shape, dtype, strides=strides)

    def fetches_for(self, buffers: Iterable[Buffer]) -> list[tuple[int, Fetch]]:
        """The slots that a run must fill to provide `buffers`, in order, and how to fill each."""
        wanted = set(buffers)
        for buffer in reversed(self._fetched):
            if buffer in wanted:
                wanted.update(buffer.needs)
        return [(b.slot, b.fetch) for b in self._fetched if b.fetch and b in wanted]


def buffers_in(fields: Iterable[object]) -> Iterator[Buffer]:
    """The buffers of the traced values in a step, or in any nested tuples."""
    for field in fields:
        if isinstance(field, Traced):
            yield field.buffer
        elif isinstance(field, tuple):
            yield from buffers_in(field)


def byte_span(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> int:
    """The bytes from an array's first element to the end of its last."""
    return dtype.itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def untraceable(what: str) -> TypeError:
    return TypeError(
        f"{what} cannot be traced: a traced value has no contents until the compiled function "
        "runs. Use fastq4's operations on it, or do this outside fastq4.compile"
    )


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refusal(*_: object, **__: object) -> NoReturn:
        raise untraceable(what)

    return refusal


class _RefusesContents:
    """Raises a clear error for each Python or NumPy feature that needs a value's contents."""

    _is_traced = True

    __bool__ = _refuse("a branch on a traced value")
    __lt__ = __le__ = __gt__ = __ge__ = _refuse("a comparison or branch on a traced value")
    __eq__ = __ne__ = _refuse("a comparison or branch on a traced value")
    __int__ = __float__ = __index__ = _refuse("using a traced value as a Python number")
    __array__ = _refuse("a NumPy call on a traced value")
    __setitem__ = _refuse("assigning into a traced value")
    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _refuse("division")
    __pow__ = __rpow__ = _refuse("a power")
    __abs__, __round__ = _refuse("abs"), _refuse("round")
    __and__ = __or__ = __xor__ = __invert__ = _refuse("a bitwise operator")
    __lshift__ = __rshift__ = _refuse("a shift")
    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # NumPy calls this for `array + traced` and the other operators.
        name = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.matmul: "matmul"}.get(
            ufunc
        )
        if name is None or method != "__call__" or options:
            raise untraceable(f"the NumPy call np.{ufunc.__name__}")
        left, right = inputs
        if left is self:
            return getattr(self, f"__{name}__")(right)
        return getattr(self, f"__r{name}__")(left)

    def __array_function__(self, function: Callable[..., Any], *_: object) -> Any:
        if function is np.shape:
            return self.shape
        raise untraceable(f"the NumPy call np.{function.__name__}")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise untraceable(f"the NumPy call .{name}")
        raise AttributeError(f"a traced value has no attribute {name!r}")


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Traced(_RefusesContents):
    """A strided view of a buffer. As in NumPy, `offset` and `strides` count bytes."""

    def __init__(
        self,
        buffers: Buffers,
        buffer: Buffer,
        shape: Shape,
        dtype: np.dtype[Any],
        offset: int = 0,
        strides: Shape | None = None,
    ) -> None:
        self.buffers, self.buffer, self.shape, self.dtype = buffers, buffer, shape, dtype
        self.offset = offset
        self.strides = contiguous_strides(shape, dtype.itemsize) if strides is None else strides

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape, self.dtype.itemsize)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def T(self) -> Traced:
        return self._view(self.shape[::-1], self.strides[::-1])

    def _view(self, shape: Shape, strides: Shape | None, skipped: int = 0) -> Traced:
        return Traced(self.buffers, self.buffer, shape, self.dtype, self.offset + skipped, strides)

    def _dummy(self) -> Array:
        """An array of this shape with no memory, on which NumPy checks shapes and indices."""
        return np.broadcast_to(np.int8(0), self.shape)

    def swapaxes(self, first: int, second: int) -> Traced:
        shape = self._dummy().swapaxes(first, second).shape
        strides = list(self.strides)
        strides[first], strides[second] = strides[second], strides[first]
        return self._view(shape, tuple(strides))

    def reshape(self, *shape: Any) -> Traced:
        new_shape = self._dummy().reshape(*shape).shape
        return begin("reshape", None).convert(self, self.dtype)._view(new_shape, None)

    def broadcast_to(self, shape: Shape) -> Traced:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self._view(shape, (0,) * (len(shape) - self.ndim) + tuple(own))

    def __getitem__(self, key: Any) -> Traced:
        parts = list(key) if isinstance(key, tuple) else [key]
        for part in parts:
            is_index = isinstance(part, numbers.Integral) and not isinstance(part, bool)
            if not (is_index or part is None or part is ... or isinstance(part, slice)):
                raise untraceable("indexing with anything but constant integers and slices")
        shape = self._dummy()[key].shape
        named = sum(part is not None and part is not ... for part in parts)
        place = parts.index(...) if ... in parts else len(parts)
        parts[place : place + 1] = [slice(None)] * (self.ndim - named)

        axes = zip(self.shape, self.strides, strict=True)
        strides, skipped = [], 0
        for part in parts:
            if part is None:
                strides.append(0)
                continue
            length, stride = next(axes)
            if isinstance(part, slice):
                start, _, step = part.indices(length)
                strides.append(stride * step)
                skipped += stride * start
            else:
                skipped += stride * (int(part) % length)
        return self._view(shape, tuple(strides), skipped if math.prod(shape) else 0)

    def __len__(self) -> int:
        return len(self._dummy())

    def __add__(self, other: Any) -> Any:
        return (
            self._in_python(operator.add, other) if self._are_integers(other) else add(self, other)
        )

    def __mul__(self, other: Any) -> Any:
        if self._are_integers(other):
            return self._in_python(operator.mul, other)
        if isinstance(other, numbers.Real) and math.isfinite(other):
            return scale(self, other if isinstance(other, np.generic) else float(other))
        return multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __pos__(self) -> Any:
        return self * 1

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        if self._are_integers(other):
            return self._in_python(operator.sub, other)
        return add(self, scale(other, -1))

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __iadd__(self, other: Any) -> Any:
        return self._replaced_by(self + other)

    def __isub__(self, other: Any) -> Any:
        return self._replaced_by(self - other)

    def __imul__(self, other: Any) -> Any:
        return self._replaced_by(self * other)

    def _replaced_by(self, result: Traced) -> Traced:
        """`x += y` makes a new value. Another name for the old one would miss the change, so using
        it from now on is an error."""
        if self.ndim == 0 and self.buffer.nbytes == self.nbytes:  # a Python number
            return result
        if self.buffer.fetch is not None:
            raise TypeError("changing an argument in place cannot be traced; write x = x + y")
        self.buffer.is_stale = True
        return result

    def __matmul__(self, other: Any) -> Any:
        return at_operator(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return at_operator(other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self._in_python(operator.floordiv, other)

    def __mod__(self, other: Any) -> Any:
        return self._in_python(operator.mod, other)

    def _are_integers(self, other: Any) -> bool:
        """Whether both are integers that are known when a call starts."""
        if isinstance(other, Traced):
            return self._are_integers(0) and other._are_integers(0)
        is_integer = type(other) is int or (
            isinstance(other, np.ndarray | np.generic) and other.dtype.kind in "iu"
        )
        return is_integer and self.dtype.kind in "iu" and self.buffer.fetch is not None

    def _in_python(self, function: Callable[[Any, Any], Any], other: Any) -> Traced:
        """Integer arithmetic, such as on positions, runs in Python before each native call."""
        if not self._are_integers(other):
            raise untraceable("// or % on anything but integer inputs")
        if type(other) is not int:
            other = begin("compile", None).array("an integer operand", other)

        def fetch(inputs: Inputs) -> Array:
            right = read_view(other, inputs)
            with np.errstate(divide="raise"):
                result = function(read_view(self, inputs).astype(INT64), np.asarray(right, INT64))
            return np.array(result, INT64, order="C")

        shape = np.broadcast_shapes(self.shape, np.shape(other))
        return self.buffers.fetched(fetch, shape, INT64, [self, other])

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype})"


def read_view(view: Any, inputs: Inputs) -> Any:
    """The contents of a view of a fetched buffer. A value that is not traced is returned as is."""
    if not isinstance(view, Traced):
        return view
    if view.size == 0:
        return np.empty(view.shape, view.dtype)
    whole = inputs[view.buffer.slot].reshape(-1).view(np.uint8)
    return np.ndarray(view.shape, view.dtype, whole, view.offset, view.strides)
