"""Registers derivatives and `vmap` rules for the custom operators.

`torch.library.register_autograd` supports neither `torch.func.grad` nor forward mode, where it
silently gives a zero tangent. So each product gets its own autograd kernel. Being part of the
operator, that also applies inside compiled and exported graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ._tracing import has_active_modes

_library = torch.library.Library("fastq4", "FRAGMENT")  # type: ignore[no-untyped-call]


def register_derivatives(
    name: str, *, backward: Callable[..., Tensor], jvp: Callable[..., Tensor]
) -> None:
    """Both functions take the operator's arguments, with a gradient or tangent as the first."""
    operator = getattr(torch.ops.fastq4, name).default

    def below_autograd(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    # Like a built-in operator's derivative, this handles one level of nested transforms.
    class Product(_SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, x: Tensor, keys: Any, weights: tuple[Any, ...]) -> Any:
            # This avoids save_for_backward, because its hooks could copy or offload the weights.
            ctx.weights = weights
            # PyTorch disables both modes here, but the enclosing transforms need them.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                return below_autograd(keys, x, *weights)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            return backward(grads[0], *ctx.weights), None, None

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
            return jvp(tangents[0], *ctx.weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def kernel(keys: Any, x: Tensor, *weights: Any) -> Any:
        if not _may_need_derivative(x):  # the Function would cost more than a small product
            return below_autograd(keys, x, *weights)
        with enable_single_level_autograd_function():
            return Product.apply(x, keys, weights)  # type: ignore[attr-defined]

    for key in ("AutogradCPU", "AutogradMeta"):
        _library.impl(name, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]


def _may_need_derivative(x: Tensor) -> bool:
    if type(x) is not Tensor or has_active_modes() or torch._C._are_functorch_transforms_active():
        return True
    # Compiled graphs enter forward mode without setting forward_ad._current_level.
    has_tangent = torch._unpack_dual(x, 0).tangent is not None
    return has_tangent or (x.requires_grad and torch.is_grad_enabled())


def register_vmap(operator: Any, *, is_product: bool) -> None:
    """A product whose weights are not batched runs once. Otherwise each member runs in turn."""

    def rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        if is_product and all(dim is None for dim in dims[1:]):
            return operator(arguments[0].movedim(dims[0], 0), *arguments[1:]), 0
        per_member = [
            [argument] * info.batch_size if dim is None else argument.unbind(dim)
            for argument, dim in zip(arguments, dims, strict=True)
        ]
        return torch.stack([operator(*member) for member in zip(*per_member, strict=True)]), 0

    operator.register_vmap(rule)
