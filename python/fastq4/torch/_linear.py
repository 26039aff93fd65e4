"""`Linear`: an `nn.Linear` with frozen quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .._core.arrays import (
    FLOAT32,
    array_to_keep,
    as_array,
    check_real,
    check_weight_dtype,
    clean,
    dense_dtype,
)
from .._core.checks import choice
from .._core.formats import DENSE_FORMATS, type_letter
from .._ops.products import ROUNDINGS
from .._tensor.qtensor import QTensor, Transposed
from .._tensor.stored import read_header
from . import _ops, _state_dict, _tracing, _weight_ids
from ._operands import LayerWeights
from ._weight import FrozenWeight, decode, refuse_write


class Linear(nn.Linear):
    """Computes `x @ w.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    `w` is a QTensor of shape `(out_features, in_features)`, and is used without a copy. A float
    NumPy array also works, and a PyTorch tensor is copied. `bias` has shape `(out_features,)`. If
    it is a `Parameter`, it is kept and can be trained; otherwise it is copied and frozen.
    `precision` has the same meaning as in `q4_matvec`.

    The result has the dtype of `x`. Gradients flow to `x` and the bias, but not to `w`.
    """

    __module__ = "fastq4.torch"

    # torch.func.functional_call sets these for the duration of a call, if given a state dict.
    weight_header: Tensor | None = None
    weight_data: Tensor | None = None
    weight_scales: Tensor | None = None
    weight_biases: Tensor | None = None

    def __init__(
        self,
        w: QTensor | Tensor | ArrayLike,
        bias: Tensor | ArrayLike | None = None,
        *,
        precision: str = "fast",
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear.__init__ would allocate float weights
        choice("Linear", "precision", precision, ROUNDINGS)
        w = _read_weights(w)
        self.register_parameter("bias", None if bias is None else _read_bias(bias, len(w)))
        dtype = torch.float32 if bias is None else self.bias.dtype
        self._initialize(LayerWeights.of(w), dtype, precision)

    def _initialize(self, weights: LayerWeights, dtype: torch.dtype, precision: str) -> None:
        self._dtype, self.precision = dtype, precision
        self.out_features, self.in_features = weights.header["shape"]
        self._set_weights(weights)

    def _set_weights(self, weights: LayerWeights) -> None:
        old = vars(self).get("_id_buffer")
        if old and old.tensor.device == weights.device:
            old.tensor.fill_(weights.id)  # in place, so that whatever captured it sees the change
        else:
            self._id_buffer = _weight_ids.IdBuffer(weights)
        self._weights = weights
        self._buffers["weight_id"] = self._id_buffer.tensor
        self._non_persistent_buffers_set.add("weight_id")

    def _active_weights(self) -> tuple[LayerWeights, Tensor | None]:
        """Returns the weights to compute with, which `functional_call` may have swapped.

        If their id is batched or traced, it cannot be read yet. The result is then the layer's own
        weights and that id, for the operators that look it up.
        """
        weights, weight_id = self._weights, self._buffers["weight_id"]
        if not (
            self.weight_header is None
            and self.weight_data is None
            and self.weight_scales is None
            and self.weight_biases is None
        ):
            return self._weights_from_attributes(), None
        assert weight_id is not None
        is_own = weight_id is self._id_buffer.tensor
        if _tracing.is_exporting() or (is_own and _tracing.is_in_make_fx()):
            _weight_ids.record_id_check(weight_id, weights)
        elif not is_own:
            if not _tracing.can_read(weight_id):
                return weights, weight_id
            if not weight_id.is_meta:
                return _weight_ids.find_weights(weight_id, weights.layout), None
            return LayerWeights(None, weights.header, weights.pack), None
        return weights, None

    def _weights_from_attributes(self) -> LayerWeights:
        entries = {k: v for k in _state_dict.KEYS if (v := getattr(self, k)) is not None}
        if not all(map(_tracing.can_read, entries.values())):
            raise TypeError(
                "Linear: under a transform or a compiler, functional_call cannot take a state "
                "dict; give it named_parameters() and named_buffers()"
            )
        return _state_dict.read_entries("Linear", entries, self._weights)

    def _readable_weights(self) -> LayerWeights:
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            raise TypeError("Linear: weights that a transform swapped in have no QTensor to read")
        return weights

    @property
    def qtensor(self) -> QTensor:
        """The quantized weights, of shape `(out_features, in_features)`."""
        w = self._readable_weights().w
        if w is None:
            raise ValueError(f"Linear: {_ops.NO_WEIGHTS}")
        return w

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only `(out_features, in_features)` float tensor, dequantized when it is read."""
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            return _weight_ids.dequantize(weight_id, weights.layout).to(self._dtype)
        if _tracing.is_traced() or _tracing.is_in_make_fx():
            return decode(weights, self._dtype)
        return FrozenWeight(weights, self._dtype, self.precision)

    def forward(self, input: Tensor) -> Tensor:
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            return _weight_ids.linear(input, weight_id, weights, self.bias, self.precision)
        return _ops.linear(input, weights, self.bias, self.precision)

    def extra_repr(self) -> str:
        format = self._weights.header["format"] + " packed" * self._weights.pack
        return f"{super().extra_repr()}, format={format}, precision={self.precision}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """Implements `.to`, `.half` and so on. An empty tensor reveals the new dtype and device."""
        weights = self._readable_weights()
        probe = fn(torch.empty(0, dtype=self._dtype, device=weights.device))
        if not (probe.is_cpu or probe.is_meta):
            raise TypeError(f"Linear: cannot move to {probe.device}; fastq4 takes CPU tensors")
        self._buffers["weight_id"] = None  # `.type` would convert it to a float
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            self._dtype = probe.dtype
            if probe.is_meta:
                weights = LayerWeights(None, weights.header, weights.pack)
        finally:
            self._set_weights(weights)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, value in _state_dict.entries_of(self._readable_weights()).items():
            destination[prefix + key] = value
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Allocates new weights, because the old ones may be shared or be a read-only file map."""
        name, weights = prefix + "weight", self._readable_weights()
        entries = {
            k: state_dict.pop(prefix + k) for k in _state_dict.KEYS if prefix + k in state_dict
        }
        if name in state_dict:
            error_msgs.append(
                f"{name}: the layer is quantized; load float weights before quantize_"
            )
            return
        if entries:
            try:
                weights = _state_dict.read_entries(name, entries, weights)
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                return
        elif strict:
            missing_keys += [prefix + key for key in _state_dict.KEYS[:2]]
        errors = len(error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if len(error_msgs) == errors:
            self._set_weights(weights)
            if local_metadata.get("assign_to_params_buffers") and prefix + "bias" in state_dict:
                self._dtype = self._dtype if self.bias is None else self.bias.dtype

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        # An id is valid only in this process, so it is not stored.
        for key in ("_weights", "_id_buffer", *_state_dict.KEYS):
            state.pop(key, None)
        state["_buffers"] = {k: v for k, v in self._buffers.items() if k != "weight_id"}
        state["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - {"weight_id"}
        weights = self._readable_weights()
        return state | {"qtensor": weights.w, "header": weights.header, "pack": weights.pack}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        read_header("unpickling a Linear", state["header"])
        weights = LayerWeights(state.pop("qtensor"), state.pop("header"), state.pop("pack"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._set_weights(weights)


def _read_weights(w: Any) -> QTensor:
    """Returns `w` as a QTensor. A float array, as `load` gives, is wrapped in a dense format."""
    if isinstance(w, Transposed):
        raise TypeError(
            "Linear: w is a transposed QTensor, but must be stored as (out_features, "
            "in_features); pass it without .T, or quantize the transposed floats"
        )
    if not isinstance(w, QTensor):
        array = array_to_keep("Linear", "w", w)
        check_weight_dtype("Linear", "w", w, array.dtype)
        if array.ndim < 2:
            raise ValueError(f"Linear: w must be a matrix, but has shape {array.shape}")
        dtype = dense_dtype(array.dtype) if array.itemsize < 8 else FLOAT32
        array = np.ascontiguousarray(array, dtype)
        w = QTensor.from_buffer(array, DENSE_FORMATS[type_letter(dtype)].name, array.shape)
    if w.ndim != 2:
        raise ValueError(f"Linear: w is a stack of shape {w.shape}; take one matrix with w[e]")
    return w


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
