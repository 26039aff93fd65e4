"""Lets `torch.func` swap and stack quantized weights, through a buffer that holds their id.

`stack_module_state` and `functional_call` see only parameters and buffers, and the quantized bytes
cannot be either (see _operands.py). So each layer has an int64 buffer, `weight_id`. When another
tensor has been put in its place, the layer calls the operators here, which look the id up on each
call. An id means nothing in another process, so exported programs never use these operators.
"""

import torch
from torch import Tensor

from . import _ops
from ._operands import LayerWeights, shape_from_layout, weights_by_id
from ._transforms import register_derivatives, register_vmap


class IdBuffer:
    """A layer's own `weight_id` tensor. This wrapper hides it from PyTorch's module tracing."""

    def __init__(self, weights: LayerWeights) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.tensor(weights.id, device=weights.device)


def find_weights(weight_id: Tensor, layout: str) -> LayerWeights:
    """Returns the weights with this id, which must have the shape that `layout` gives."""
    if weight_id.is_meta:
        raise ValueError(f"Linear: {_ops.NO_WEIGHTS}")
    if weight_id.dtype != torch.int64 or weight_id.ndim:
        raise ValueError(
            f"Linear: weight_id must be an int64 scalar, not {weight_id.dtype} of shape "
            f"{tuple(weight_id.shape)}; do not convert it, and use torch.vmap for a stack"
        )
    weights = weights_by_id.get(int(weight_id))
    if weights is None:
        raise ValueError(
            "Linear: weight_id names no weights in this process; keep the model that it came from "
            "alive and on the CPU, and take its buffers again after load_state_dict"
        )
    found, expected = tuple(weights.header["shape"]), shape_from_layout(layout)
    if found != expected:
        raise ValueError(f"Linear: weight_id names {found} weights, but the layer has {expected}")
    return weights


def record_id_check(weight_id: Tensor, weights: LayerWeights) -> None:
    """Makes a graph that holds `weights` as constants raise once the layer has other weights.

    The graph shares the layer's bias, so it would otherwise mix the old weights with a new bias.
    """
    if weights.w is not None:
        message = "Linear: the layer's weights are not those that were traced; export it again"
        torch._assert_async(weight_id == weights.id, message)


@torch.library.custom_op("fastq4::multiply_by_id", mutates_args=())
def _multiply(x: Tensor, weight_id: Tensor, layout: str, precision: str | None) -> Tensor:
    """Runs `matvec`, or `vecmat` if `precision` is None."""
    weights = find_weights(weight_id, layout).arguments
    return _ops.vecmat(x, *weights) if precision is None else _ops.matvec(x, *weights, precision)


@torch.library.custom_op("fastq4::dequantize_by_id", mutates_args=())
def dequantize(weight_id: Tensor, layout: str) -> Tensor:
    return _ops.dequantize(*find_weights(weight_id, layout).arguments)


@_multiply.register_fake
def _(x: Tensor, weight_id: Tensor, layout: str, precision: str | None) -> Tensor:
    rows, cols = shape_from_layout(layout)
    inputs, outputs = (rows, cols) if precision is None else (cols, rows)
    _ops.check_input(x, weight_id, inputs)
    return x.new_empty((*x.shape[:-1], outputs))


@dequantize.register_fake
def _(weight_id: Tensor, layout: str) -> Tensor:
    return weight_id.new_empty(shape_from_layout(layout), dtype=torch.float32)


def _backward(grad: Tensor, weight_id: Tensor, layout: str, precision: str | None) -> Tensor:
    return _multiply(grad, weight_id, layout, "float32" if precision is None else None)


def _jvp(tangent: Tensor, weight_id: Tensor, layout: str, precision: str | None) -> Tensor:
    return _multiply(tangent, weight_id, layout, None if precision is None else "float32")


register_derivatives("multiply_by_id", backward=_backward, jvp=_jvp)
register_vmap(_multiply, is_product=True)
register_vmap(dequantize, is_product=False)


def linear(
    x: Tensor, weight_id: Tensor, own: LayerWeights, bias: Tensor | None, precision: str
) -> Tensor:
    """`_ops.linear` with the weights that `weight_id` names. `own` gives only their shape."""

    def product(x: Tensor, own: LayerWeights, precision: str) -> Tensor:
        # The id is copied, because load_state_dict may overwrite it before the backward pass.
        return _multiply(x, weight_id.clone(), own.layout, precision)

    return _ops.linear(x, own, bias, precision, product)
