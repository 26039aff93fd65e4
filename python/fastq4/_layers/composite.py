"""What the composite operations share: checks of their weights, and running with `out`."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._compiler.compile import Compiled
from .._compiler.traced import Traced
from .._core.arrays import Floats, Shape, check_weight_dtype
from .._core.dlpack import can_move
from .._ops.call import Call
from .._ops.elementwise import rms_norm
from .._ops.weights import read_weights
from .._tensor.qtensor import QTensor, Transposed

OptionalVector = ArrayLike | None


def as_operand(call: Call, name: str, value: Any) -> Any:
    """Makes a list into one array. As a compiled function's argument, it would be many inputs."""
    if type(value) is np.ndarray or isinstance(value, QTensor | Transposed | Traced):
        return value
    array = call.array(name, value)
    if isinstance(value, bytes) or array.dtype.kind in "OSU":
        check_weight_dtype(call.function, name, value, array.dtype)
    return value if can_move(value) else array  # a view of a PyTorch tensor must not be kept


def matrix_shape(call: Call, name: str, w: Any) -> Shape:
    shape = read_weights(call, name, w).shape
    if len(shape) != 2:
        raise call.error(f"{name} must be a matrix, but has shape {shape}")
    return shape


def check_shape(call: Call, name: str, value: Any, wanted: Shape, meaning: str) -> None:
    shape = matrix_shape(call, name, value) if len(wanted) == 2 else call.reals(name, value).shape
    if shape != wanted:
        raise call.error(f"{name} has shape {shape}, but must be {meaning} = {wanted}")


def optional_norm(x: Floats, weight: OptionalVector, eps: float) -> Floats:
    return x if weight is None else rms_norm(x, weight, eps=eps)


def run_into(
    compiled: Compiled, call: Call, arguments: tuple[Any, ...], out: Any, shape: Shape
) -> Floats:
    """Runs a compiled function, and copies its result into `out` if that is given."""
    if out is None:
        y: Floats = compiled.run(call, arguments, {})
        return y
    _note_inputs(call, arguments)
    y = call.result(shape, out)
    y[...] = compiled.run(call, arguments, {})
    return y


def _note_inputs(call: Call, value: Any) -> None:
    """Tells `call` about every weight, so that it refuses an `out` that overlaps one."""
    if isinstance(value, tuple | list):
        for item in value:
            _note_inputs(call, item)
    elif isinstance(value, QTensor | Transposed):
        read_weights(call, "a weight", value)
    elif isinstance(value, np.ndarray) or can_move(value):
        call.array("an input", value)
    elif dataclasses.is_dataclass(value):
        _note_inputs(call, list(vars(value).values()))
