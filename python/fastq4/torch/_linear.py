"""`Linear`: an `nn.Linear` with frozen quantized weights."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .._core.arrays import FLOAT32, as_array, check_real, clean
from .._core.checks import choice
from .._ops.products import ROUNDINGS, q4_matvec
from .._tensor.qtensor import QTensor
from . import _ops, _weight_ids
from ._layer import FrozenLayer, as_weights
from ._operands import LayerWeights
from ._tracing import is_unobserved


class Linear(FrozenLayer, nn.Linear):  # type: ignore[override]
    """Computes `x @ w.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    `w` is a QTensor of shape `(out_features, in_features)`, and is used without a copy. A float
    NumPy array also works, and a PyTorch tensor is copied. `bias` has shape `(out_features,)`. If
    it is a `Parameter`, it is kept and can be trained; otherwise it is copied and frozen.
    `precision` has the same meaning as in `q4_matvec`.

    The result has the dtype of `x`. Gradients flow to `x` and the bias, but not to `w`.
    """

    __module__ = "fastq4.torch"

    def __init__(
        self,
        w: QTensor | Tensor | ArrayLike,
        bias: Tensor | ArrayLike | None = None,
        *,
        precision: str = "fast",
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear.__init__ would allocate float weights
        choice("Linear", "precision", precision, ROUNDINGS)
        w = as_weights("Linear", "w", w)
        self.register_parameter("bias", None if bias is None else _read_bias(bias, len(w)))
        dtype = torch.float32 if bias is None else self.bias.dtype
        self._initialize(LayerWeights.of(w), dtype, precision)

    def _initialize(self, weights: LayerWeights, dtype: torch.dtype, precision: str) -> None:
        self.out_features, self.in_features = weights.header["shape"]
        super()._initialize(weights, dtype, precision)

    def forward(self, input: Tensor) -> Tensor:
        # Generating makes hundreds of one-vector calls a token. They skip the general path.
        if (
            is_unobserved(input)
            and input.dtype is torch.float32
            and self._buffers["weight_id"] is self._id_buffer.tensor
            and self.weight_header is self.weight_data is None
            and self.weight_scales is self.weight_biases is None
            and (w := self._weights.w) is not None
            and not (input.is_nested or input.is_neg() or torch._C._is_any_autocast_enabled())
            and (shape := (x := input.numpy()).shape)
            and x.size == shape[-1] == w._shape[1]
        ):
            vector = q4_matvec(w, x.ravel(), precision=self.precision)
            y = torch.from_numpy(vector.reshape(shape[:-1] + vector.shape))
            # `self.bias` alone would take a microsecond. A parametrized bias is not in this dict.
            return y if self._parameters.get("bias", y) is None else (y + self.bias).float()
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            return _weight_ids.linear(input, weight_id, weights, self.bias, self.precision)
        return _ops.linear(input, weights, self.bias, self.precision)


def _read_bias(bias: Any, rows: int) -> nn.Parameter:
    array = as_array("Linear", "bias", bias)
    check_real("Linear", "bias", bias, array.dtype)
    if array.shape != (rows,):
        raise ValueError(f"Linear: bias has shape {array.shape}, but w has {rows} rows")
    if isinstance(bias, Tensor) and bias.is_floating_point():
        if isinstance(bias, nn.Parameter):
            return bias
        return nn.Parameter(bias.detach().clone(), requires_grad=False)
    return nn.Parameter(torch.from_numpy(clean(array, FLOAT32).copy()), requires_grad=False)
