"""`Linear.weight`: looks like a float tensor to code that reads it, and refuses to be written."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _ops
from ._operands import Operands

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_SETTERS = (Tensor.__setitem__, Tensor.data.__set__)  # type: ignore[attr-defined]
# These read a tensor's memory without an operation.
_READERS = (
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__dlpack__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
)


def refuse_change() -> NoReturn:
    raise TypeError(
        "Linear: the quantized weight is frozen; make a new Linear from the changed values"
    )


def decode(weights: Operands, dtype: torch.dtype) -> Tensor:
    return _ops.dequantize(*_ops.graph_arguments(weights)).to(dtype)


def _decoded(arguments: Any) -> Any:
    return tree_map_only(FrozenWeight, lambda w: decode(w.weights, w.dtype), arguments)


class FrozenWeight(Tensor):
    """It has no memory. `F.linear` takes the quantized product; the rest get a decoded copy.

    As a subclass, it also turns off fused paths that would bypass the layer, such as that of
    `TransformerEncoderLayer`.
    """

    weights: Operands
    precision: str

    def __new__(cls, weights: Operands, dtype: torch.dtype, precision: str) -> "FrozenWeight":
        shape = weights.header["shape"]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=weights.device)
        self.weights, self.precision = weights, precision
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            w = given["weight"]
            if isinstance(w, cls) and not isinstance(given["input"], cls):
                return _ops.linear(given["input"], w.weights, given.get("bias"), w.precision)
        if func in _SETTERS and isinstance(args[0], cls):
            refuse_change()
        if func in _READERS or func in _SETTERS:
            return func(*_decoded(args), **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALIASES:  # such as .data
            return cls(args[0].weights, args[0].dtype, args[0].precision)
        for place, parameter in enumerate(func._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                refuse_change()
        return func(*_decoded(args), **_decoded(kwargs))
