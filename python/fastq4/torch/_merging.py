"""Lets PEFT merge an adapter, which it does by writing to the weight of the layer that it wraps.

An adapter's change is usually smaller than a 4-bit step, so rounding to the layer's own format
would give back nearly the old weights. By default the sum is therefore stored in 8 bits.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._calibration import quantize
from .._core.fallbacks import head_format
from .._ops.quantize import dequantize
from .._tensor.qtensor import QTensor
from ._operands import LayerWeights
from ._recipe import is_float, quantize_like
from ._weight import FrozenWeight

_UPDATES = (Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.copy_)
_DATA: Any = Tensor.data
# The cost is reported in these steps, so that Python shows a few warnings and not one per layer.
_PERCENTAGES = (1, 10, 25, 50)


class MergeableWeight(FrozenWeight):
    """The `weight` of a layer that has an adapter. Writing to all of it requantizes the layer."""

    layer: Any

    @staticmethod
    def of(layer: Any) -> Tensor:
        weight: Any = MergeableWeight(layer._weights, layer._dtype, layer.precision)
        weight.layer = layer
        return weight

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc, override]
        return self.add_(other)

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc, override]
        return self.sub_(other)

    def __imul__(self, other: Any) -> Any:  # type: ignore[misc, override]
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Any:  # type: ignore[misc, override]
        return self.div_(other)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and isinstance(weight := args[0], MergeableWeight):
            if func == _DATA.__get__:
                return weight
            if func in _UPDATES:
                weight._update(lambda values: func(values, *args[1:], **(kwargs or {})))
                return weight
            if func == _DATA.__set__:
                if args[1] is not weight:  # `weight.data += delta` has already written
                    weight._update(lambda values: values.copy_(args[1]))
                return None
        return super().__torch_function__(func, types, args, kwargs)

    def _update(self, write: Callable[[Tensor], Tensor]) -> None:
        old = self.layer.qtensor
        before = torch.from_numpy(dequantize(old))
        with torch.no_grad():
            after = write(before.clone())
        if torch.equal(before, after):
            return
        new = _requantize(after, old, self.layer.merge_format)
        if new.format != "f32":
            error = torch.dist(torch.from_numpy(dequantize(new)), after) / torch.dist(before, after)
            warnings.warn(_describe_cost(old, new, float(error)), stacklevel=3)
        self.weights = LayerWeights.of(new.pack() if old.is_packed else new)
        self.layer._set_weights(self.weights)


def _requantize(values: Tensor, old: QTensor, format: str | None) -> QTensor:
    if format is None:
        fits = old.shape[1] % 32 == 0 and not is_float(old)
        format = (head_format(old.format) if fits else None) or "f32"
    if format == old.format and old.column_order is None:
        return quantize_like(values, old)
    return quantize(values, format)


def _describe_cost(old: QTensor, new: QTensor, error: float) -> str:
    bound = next((percent for percent in _PERCENTAGES if error < percent / 100), None)
    share = f"under {bound}%" if bound else f"over {_PERCENTAGES[-1]}%"
    return (
        f"fastq4: merging an adapter requantizes {old.format} weights as {new.format}. They take "
        f"{new.nbytes / old.nbytes:.1f} times the memory, and the rounding error is {share} of "
        "the adapter's change. An unmerged adapter is exact."
    )
