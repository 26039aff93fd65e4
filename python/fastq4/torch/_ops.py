"""The custom operators `torch.ops.fastq4.*`, their derivatives, and `linear`, which calls them.

The operators work in float32. Ordinary PyTorch operators convert dtypes and add the bias. Saved
exported programs refer to the operators by name, so their schemas must not change.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import products as _products
from .._ops import quantize as _quantize
from .._tensor.qtensor import QTensor
from ._operands import LayerWeights, OpArguments, qtensor_from, shape_from_layout

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
NO_WEIGHTS = "the layer is on the meta device and has no weights; load them with load_state_dict"


def _check_input(x: Tensor, data: Tensor, length: int) -> None:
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
    floats = x.numpy(force=True)
    if floats.size != floats.shape[-1] or not floats.size:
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
    _check_input(x, data, shape_from_layout(layout)[1])
    return _multiply(qtensor_from(data, scales, biases, layout), x, precision)


@torch.library.custom_op("fastq4::vecmat", mutates_args=())
def vecmat(
    a: Tensor, data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str
) -> Tensor:
    """Computes `a @ w`, from `(..., rows)` to `(..., cols)`."""
    _check_input(a, data, shape_from_layout(layout)[0])
    w = qtensor_from(data, scales, biases, layout)
    return torch.from_numpy(_products.q4_vecmat(a.numpy(force=True), w))


@torch.library.custom_op("fastq4::dequantize", mutates_args=())
def dequantize(data: Tensor, scales: Tensor | None, biases: Tensor | None, layout: str) -> Tensor:
    return torch.from_numpy(_quantize.dequantize(qtensor_from(data, scales, biases, layout)))


@matvec.register_fake
def _(x: Tensor, data: Tensor, scales: Any, biases: Any, layout: str, precision: str) -> Tensor:
    rows, cols = shape_from_layout(layout)
    _check_input(x, data, cols)
    return x.new_empty((*x.shape[:-1], rows))


@vecmat.register_fake
def _(a: Tensor, data: Tensor, scales: Any, biases: Any, layout: str) -> Tensor:
    rows, cols = shape_from_layout(layout)
    _check_input(a, data, rows)
    return a.new_empty((*a.shape[:-1], cols))


@dequantize.register_fake
def _(data: Tensor, scales: Any, biases: Any, layout: str) -> Tensor:
    return data.new_empty(shape_from_layout(layout), dtype=torch.float32)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # This avoids save_for_backward, because saved-tensor hooks could copy or offload the weights.
    ctx.weights = inputs[1:5]


# The backward pass of matvec is vecmat, and vice versa. Rounding the input to int8 is treated as
# the identity (a straight-through estimator).
matvec.register_autograd(
    lambda ctx, grad: (vecmat(grad, *ctx.weights), *[None] * 5), setup_context=_save_weights
)
vecmat.register_autograd(
    lambda ctx, grad: (matvec(grad, *ctx.weights, "float32"), *[None] * 4),
    setup_context=_save_weights,
)


class _Transformable(torch.autograd.Function):
    """The products for `torch.func` and forward-mode autograd, which custom operators lack.

    It runs `matvec`, or `vecmat` if `precision` is None.
    """

    @staticmethod
    def forward(x: Tensor, weights: LayerWeights, precision: str | None) -> Tensor:
        arguments = weights.arguments
        return vecmat(x, *arguments) if precision is None else matvec(x, *arguments, precision)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.weights, ctx.transposed = inputs[1], inputs[2] is None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _transformable(grad, ctx.weights, "float32" if ctx.transposed else None), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _transformable(tangents[0], ctx.weights, None if ctx.transposed else "float32")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Tensor, int]:
        return _transformable(inputs[0].movedim(in_dims[0], 0), *inputs[1:]), 0


_transformable: Any = _Transformable.apply


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dynamo_is_exporting() -> bool:
    """Dynamo runs this, where it would trace `is_exporting()`, which PyTorch 2.7 takes to be always
    true. That version also sets no flag during a strict export, so we ask Dynamo itself."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return torch.compiler.is_exporting() or InstructionTranslator.current_tx().export


def graph_arguments(weights: LayerWeights) -> OpArguments:
    """Returns the operator arguments to record in a traced graph."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("Linear: torch.jit.trace is not supported; use torch.export")
    in_dynamo = torch.compiler.is_dynamo_compiling()
    exports = _dynamo_is_exporting() if in_dynamo else torch.compiler.is_exporting()
    return weights.export_arguments() if exports else weights.arguments


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def _product(x: Tensor, weights: LayerWeights, precision: str) -> Tensor:
    if is_traced():
        return matvec(x, *graph_arguments(weights), precision)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _transformable(x, weights, precision)
    w = weights.w
    if (
        w is not None
        and type(x) is Tensor
        and x.is_cpu
        and x.shape[-1:] == w._shape[1:]
        and not (x.requires_grad and torch.is_grad_enabled())
        and not torch._C._len_torch_dispatch_stack()
    ):  # nothing records this call, so skip the dispatcher, which costs as much as a small layer
        return _multiply(w, x, precision)
    return matvec(x, *weights.arguments, precision)


def linear(x: Tensor, weights: LayerWeights, bias: Tensor | None, precision: str) -> Tensor:
    """`F.linear`, computed in float32 and rounded once to the dtype that `F.linear` returns."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"Linear: the input must be a float tensor, not {found}")
    if x.is_nested:
        raise TypeError("Linear: the input is a nested tensor; pad it, or pass its values()")
    dtype = x.dtype
    y = _product(x if dtype == torch.float32 else x.float(), weights, precision)
    if bias is not None:
        y = y + bias
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    return y if y.dtype == dtype else y.to(dtype)
