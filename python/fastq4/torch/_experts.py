"""`Experts`: the feed-forward networks of a mixture of experts, as stacks of quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .._core.checks import choice
from .._ops.products import ROUNDINGS, q4_matvec, q4_vecmat
from .._tensor.qtensor import QTensor
from .._tensor.stacks import reshape
from ._layer import FrozenLayer, as_weights
from ._openmp import make_room
from ._operands import LayerWeights
from ._ops import FLOATS
from ._recipe import as_matrix

Activation = Callable[[Tensor], Tensor]


def stack_names(module: nn.Module) -> tuple[str, str]:
    """The names of the two 3-D parameters of transformers' experts."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class _Product(torch.autograd.Function):
    """From `(tokens, 1 or k, cols)` and the `(tokens, k)` experts to `(tokens, k, rows)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, w: QTensor, precision: str) -> Tensor:
        ctx.w, ctx.shape, ctx.ids = w, x.shape, ids.numpy(force=True).copy()
        make_room(w.shape[1] * w.shape[2], ids.numel())
        y = q4_matvec(w, x.numpy(force=True), experts=ctx.ids, precision=precision)
        return torch.from_numpy(y)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = grad.numpy(force=True)
        result = np.empty((*ctx.ids.shape, ctx.shape[-1]), np.float32)
        for expert in np.unique(ctx.ids):
            chosen = ctx.ids == expert
            result[chosen] = q4_vecmat(grads[chosen], ctx.w[expert])
        return torch.from_numpy(result).sum_to_size(ctx.shape), None, None, None


class Stack(FrozenLayer):
    """One projection of every expert. It is held and saved as one tall matrix."""

    def __init__(
        self, weights: LayerWeights, count: int, dtype: torch.dtype, precision: str
    ) -> None:
        super().__init__()
        self.count = count
        self._initialize(weights, dtype, precision)

    @property
    def qtensor(self) -> QTensor:
        """The quantized weights, of shape `(experts, outputs, inputs)`."""
        w = super().qtensor
        return reshape(w, (self.count, len(w) // self.count, w.shape[1]))

    @property
    def weight(self) -> Tensor:
        return super().weight.unflatten(0, (self.count, -1))  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.count} experts{super().extra_repr()}"

    def forward(self, x: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
        y = _Product.apply(x.float(), ids, self.qtensor, self.precision)  # type: ignore[no-untyped-call]
        return (y if bias is None else y + bias[ids]).to(x.dtype)


class Experts(nn.Module):
    """Sums the outputs of each token's chosen experts, with the arguments of transformers' experts.

    `gate_up` is `(experts, 2 * hidden, features)`, with each expert's gate above its up
    projection, and `down` is `(experts, features, hidden)`. Both are taken as by `Linear`. An
    expert computes `down(activation(gate(x)) * up(x))`. Gradients flow to the input and to the
    routing weights.
    """

    __module__ = "fastq4.torch"

    # A module of transformers that is converted in place has its own values of these.
    has_gate = True
    has_bias = has_post_expert_norm = is_transposed = False

    def __init__(
        self,
        gate_up: QTensor | Tensor | ArrayLike,
        down: QTensor | Tensor | ArrayLike,
        *,
        activation: Activation | None = None,
        precision: str = "fast",
    ) -> None:
        nn.Module.__init__(self)
        choice("Experts", "precision", precision, ROUNDINGS)
        first = as_weights("Experts", "gate_up", gate_up, 3)
        second = as_weights("Experts", "down", down, 3)
        count, features, hidden = second.shape
        if first.shape != (count, 2 * hidden, features) or not count:
            raise ValueError(
                f"Experts: gate_up has shape {first.shape} and down {second.shape}, but they "
                "must be (experts, 2 * hidden, features) and (experts, features, hidden)"
            )
        self.act_fn = nn.SiLU() if activation is None else activation
        for name, w in zip(stack_names(self), (first, second), strict=True):
            weights = LayerWeights.of(reshape(w, as_matrix(w.shape)))
            self._add_stack(name, weights, count, torch.float32, precision)

    def _add_stack(
        self, name: str, weights: LayerWeights, count: int, dtype: torch.dtype, precision: str
    ) -> None:
        # Without "_proj", PEFT's target_modules do not mistake the stack for a linear layer.
        stack = Stack(weights, count, dtype, precision).train(self.training)
        self.add_module(name.removesuffix("_proj"), stack)

    def __getattr__(self, name: str) -> Any:
        """`gate_up_proj` and `down_proj` read as the float parameters that they replace."""
        stack = vars(self).get("_modules", {}).get(name.removesuffix("_proj"))
        if name.endswith("_proj") and isinstance(stack, Stack):
            return stack.weight.mT if self.is_transposed else stack.weight
        return super().__getattr__(name)

    def _project(self, name: str, x: Tensor, ids: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return getattr(self, name.removesuffix("_proj"))(x, ids, bias)

    def _activate(self, y: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(y)
        if hasattr(self, "_apply_gate"):  # such as gpt-oss's, which interleaves and clamps
            return self._apply_gate(y)
        gate, up = y.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From `(tokens, features)`, and each token's `(tokens, k)` experts and their weights."""
        x, ids = hidden_states, top_k_index
        if x.dtype not in FLOATS:
            raise TypeError(f"Experts: the input must be a float tensor, not {x.dtype}")
        if (x.ndim, ids.ndim) != (2, 2) or len(x) != len(ids) or top_k_weights.shape != ids.shape:
            raise ValueError(
                f"Experts: the arguments have shapes {tuple(x.shape)}, {tuple(ids.shape)} and "
                f"{tuple(top_k_weights.shape)}, but must be (tokens, features), (tokens, k) "
                "and (tokens, k)"
            )
        first, second = stack_names(self)
        hidden = self._activate(self._project(first, x[:, None], ids).flatten(0, 1))
        y = self._project(second, hidden.unflatten(0, ids.shape), ids)  # type: ignore[no-untyped-call]
        if self.has_post_expert_norm:
            y = self._apply_post_expert_norm(y.flatten(0, 1), ids.flatten()).view_as(y)
        return (y * top_k_weights[..., None]).sum(1).to(x.dtype)
