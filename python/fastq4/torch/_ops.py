"""The custom operators `torch.ops.fastq4.*`, their derivatives, and `linear`, which calls them.

The operators work in float32. Ordinary PyTorch operators convert dtypes and add the bias. Saved
exported programs refer to the operators by name, so their schemas must not change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import products as _products
from .._ops import quantize as _quantize
from .._tensor.qtensor import QTensor
from ._openmp import make_room
from ._operands import LayerWeights, OpArguments, qtensor_from, shape_from_layout
from ._tracing import is_exporting, is_traced, is_unobserved
from ._transforms import register_derivatives, register_vmap

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
NO_WEIGHTS = "the layer is on the meta device and has no weights; load them with load_state_dict"


def check_input(x: Tensor, data: Tensor, length: int) -> None:
    if x.device != data.device:
        if data.is_meta:
            raise ValueError(f"Linear: {NO_WEIGHTS}")
        raise TypeError(f"Linear: the input is on {x.device}, but fastq4 takes CPU tensors")
    if x.dtype != torch.float32:
        raise TypeError(f"Linear: the operators take float32, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != length:
        raise ValueError(
            f"Linear: the input has shape {tuple(x.shape)}, but the layer takes (..., {length})"
        )


def _multiply(w: QTensor, x: Tensor, precision: str) -> Tensor:
    floats, (rows, cols) = x.numpy(force=True), w._shape
    make_room(rows * cols, floats.size // max(cols, 1))
    if floats.size != cols or not cols:
        return torch.from_numpy(_products.q4_matvec(w, floats, precision=precision))
    y = _products.q4_matvec(w, floats.ravel(), precision=precision)  # 1-D input is the fastest path
    return torch.from_numpy(y.reshape(floats.shape[:-1] + y.shape))


@torch.library.custom_op("fastq4::matvec", mutates_args=())
def matvec(
    x: Tensor,
    data: Tensor,
    scales: Tensor | None,
    biases: Tensor | None,
    layout: str,
    precision: str,
) -> Tensor:
    """Computes `x @ w.T`, from `(..., cols)` to `(..., rows)`."""
    check_input(x, data, shape_from_layout(layout)[1])
    return _multiply(qtensor_from(data, scales, biases, layout), x, precision)


@torch.library.custom_op("fastq4::vecmat", mutates_args=())
def vecmat(
    a: Tensor, data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> Tensor:
    """Computes `a @ w`, from `(..., rows)` to `(..., cols)`."""
    check_input(a, data, shape_from_layout(layout)[0])
    w = qtensor_from(data, scales, biases, layout)
    make_room(w.shape[0] * w.shape[1], a.shape[:-1].numel())
    return torch.from_numpy(_products.q4_vecmat(a.numpy(force=True), w))


@torch.library.custom_op("fastq4::dequantize", mutates_args=())
def dequantize(data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str) -> Tensor:
    return torch.from_numpy(_quantize.dequantize(qtensor_from(data, scales, biases, layout)))


@torch.library.custom_op("fastq4::embedding", mutates_args=())
def embedding(
    ids: Tensor, data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> Tensor:
    """Dequantizes the rows `ids`, from `(...)` to `(..., cols)`."""
    w = qtensor_from(data, scales, biases, layout)
    rows = ids.numpy(force=True)
    if (outside := rows[(rows < 0) | (rows >= len(w))]).size:  # nn.Embedding's type of error
        raise IndexError(f"Embedding: the input holds {outside[0]}, but must be in range({len(w)})")
    return torch.from_numpy(_quantize.dequantize(w, rows))


@embedding.register_fake
def _(ids: Tensor, data: Tensor, scales: Any, biases: Any, layout: str) -> Tensor:
    return ids.new_empty((*ids.shape, shape_from_layout(layout)[1]), dtype=torch.float32)


@matvec.register_fake
def _(x: Tensor, data: Tensor, scales: Any, biases: Any, layout: str, precision: str) -> Tensor:
    rows, cols = shape_from_layout(layout)
    check_input(x, data, cols)
    return x.new_empty((*x.shape[:-1], rows))


@vecmat.register_fake
def _(a: Tensor, data: Tensor, scales: Any, biases: Any, layout: str) -> Tensor:
    rows, cols = shape_from_layout(layout)
    check_input(a, data, rows)
    return a.new_empty((*a.shape[:-1], cols))


@dequantize.register_fake
def _(data: Tensor, scales: Any, biases: Any, layout: str) -> Tensor:
    return data.new_empty(shape_from_layout(layout), dtype=torch.float32)


# The backward pass of matvec is vecmat, and vice versa. Rounding the input to int8 is treated as
# the identity (a straight-through estimator).
register_derivatives(
    "matvec",
    backward=lambda grad, *weights: vecmat(grad, *weights[:4]),
    jvp=lambda tangent, *weights: matvec(tangent, *weights[:4], "float32"),
)
register_derivatives(
    "vecmat", backward=lambda grad, *weights: matvec(grad, *weights, "float32"), jvp=vecmat
)
register_vmap(matvec, is_product=True)
register_vmap(vecmat, is_product=True)
register_vmap(embedding, is_product=True)
register_vmap(dequantize, is_product=False)


def graph_arguments(weights: LayerWeights) -> OpArguments:
    """Returns the operator arguments to record in a traced graph."""
    return weights.export_arguments() if is_exporting() else weights.arguments


def look_up(ids: Tensor, weights: LayerWeights, dtype: torch.dtype) -> Tensor:
    """`F.embedding`, which decodes only the rows that it returns."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"Embedding: the input must be an int64 or int32 tensor, not {found}")
    if ids.device != weights.device:
        if weights.w is None:
            raise ValueError(f"Embedding: {NO_WEIGHTS}")
        raise TypeError(f"Embedding: the input is on {ids.device}, but fastq4 takes CPU tensors")
    return embedding(ids, *graph_arguments(weights)).to(dtype)


def _product(x: Tensor, weights: LayerWeights, precision: str) -> Tensor:
    if is_traced():
        return matvec(x, *graph_arguments(weights), precision)
    w = weights.w
    if w is not None and is_unobserved(x) and x.shape[-1:] == w._shape[1:]:
        return _multiply(w, x, precision)  # the dispatcher would cost as much as a small layer
    return matvec(x, *weights.arguments, precision)


def linear(
    x: Tensor,
    weights: LayerWeights,
    bias: Tensor | None,
    precision: str,
    product: Callable[[Tensor, LayerWeights, str], Tensor] = _product,
) -> Tensor:
    """`F.linear`, computed in float32 and rounded once to the dtype that `F.linear` returns."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"Linear: the input must be a float tensor, not {found}")
    if x.is_nested:
        raise TypeError("Linear: the input is a nested tensor; pad it, or pass its values()")
    dtype = x.dtype
    y = product(x if dtype == torch.float32 else x.float(), weights, precision)
    if bias is not None:
        y = y + bias
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    return y if y.dtype == dtype else y.to(dtype)
