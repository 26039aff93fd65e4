"""`Linear.weight`: a tensor subclass that dequantizes when it is read, and raises when written."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _ops
from ._operands import LayerWeights

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_SETTERS = (Tensor.__setitem__, Tensor.data.__set__)  # type: ignore[attr-defined]
# These methods read a tensor's memory directly, so __torch_dispatch__ never sees them.
_READERS = (
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__dlpack__,
    Tensor.__format__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
)


def refuse_write(*_: object) -> NoReturn:
    raise TypeError(
        "fastq4: the quantized weight is frozen; make a new layer from the changed values, or "
        "leave this one in floats with skip"
    )


def decode(weights: LayerWeights, dtype: torch.dtype) -> Tensor:
    return _ops.dequantize(*_ops.graph_arguments(weights)).to(dtype)


def _decoded(arguments: Any) -> Any:
    return tree_map_only(_ReadOnly, lambda tensor: tensor._read(), arguments)


class _ReadOnly(Tensor):
    """A tensor without storage. Operators get its values from `_read`; its views are read-only."""

    def _read(self) -> Tensor:
        raise NotImplementedError

    # Tensor's versions turn a TypeError into NotImplemented, and `w += 1` would then run `w + 1`.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refuse_write
    __ifloordiv__ = __imod__ = __ipow__ = refuse_write  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            w = given["weight"]
            if isinstance(w, FrozenWeight) and not isinstance(given["input"], _ReadOnly):
                return _ops.linear(given["input"], w.weights, given.get("bias"), w.precision)
        if func is Tensor.__getitem__ and isinstance(args[0], FrozenWeight):
            row, *rest = args[1] if type(args[1]) is tuple and args[1] else (args[1],)
            # Some models read one row of a large table in every forward pass.
            if type(row) is int and 0 <= row < len(args[0]) and args[0].is_cpu:
                values = _ops.look_up(torch.tensor(row), args[0].weights, args[0].dtype)
                return _FrozenView(values)[tuple(rest)]
        if func in _SETTERS and isinstance(args[0], _ReadOnly):
            refuse_write()
        if func in _READERS or func in _SETTERS:
            result = func(*_decoded(args), **kwargs)
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALIASES and isinstance(args[0], FrozenWeight):  # such as .data
            return FrozenWeight(args[0].weights, args[0].dtype, args[0].precision)
        for place, parameter in enumerate(func._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info and parameter.alias_info.is_write
            if is_written and any(isinstance(leaf, _ReadOnly) for leaf in tree_leaves(value)):
                refuse_write()
        plain = _decoded(args)
        result = func(*plain, **_decoded(kwargs))
        if not (func.is_view and isinstance(args[0], _ReadOnly)):
            return result
        memory = plain[0].untyped_storage()  # a view operator such as reshape may return a copy
        return tree_map_only(
            Tensor, lambda t: _FrozenView(t) if t.untyped_storage() is memory else t, result
        )


class FrozenWeight(_ReadOnly):
    """`F.linear` uses the quantized kernels on this tensor. Other operators get a dequantized copy.

    Being a Tensor subclass also disables PyTorch's fused fast paths, such as the one in
    `TransformerEncoderLayer`, which would bypass the layer.
    """

    weights: LayerWeights
    precision: str
    _no_swap: object

    def __new__(cls, weights: LayerWeights, dtype: torch.dtype, precision: str) -> "FrozenWeight":
        shape = weights.header["shape"]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=weights.device)
        self.weights, self.precision = weights, precision
        # torch.utils.swap_tensors would not reach the layer. It refuses weakly referenced tensors.
        self._no_swap = weakref.ref(self)
        return self

    def _read(self) -> Tensor:
        return decode(self.weights, self.dtype)


class _FrozenView(_ReadOnly):
    """A view of a dequantized copy. It is read-only, because a write would not reach the layer."""

    _view: Tensor

    def __new__(cls, view: Tensor) -> "_FrozenView":
        self = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=view.device,
        )
        self._view = view
        return self

    def _read(self) -> Tensor:
        return self._view
