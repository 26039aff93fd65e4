"""`FrozenLayer`: the base of the layers, which holds, saves and loads one quantized matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.arrays import FLOAT32, array_to_keep, check_weight_dtype, dense_dtype
from .._core.formats import DENSE_FORMATS, type_letter
from .._tensor.qtensor import QTensor, Transposed
from .._tensor.stored import read_header
from . import _ops, _state_dict, _tracing, _weight_ids
from ._merging import MergeableWeight
from ._operands import LayerWeights
from ._weight import FrozenWeight, decode, refuse_write


class FrozenLayer(nn.Module):
    # torch.func.functional_call sets these for the duration of a call, if given a state dict.
    weight_header: Tensor | None = None
    weight_data: Tensor | None = None
    weight_scales: Tensor | None = None
    weight_biases: Tensor | None = None

    merge_format: str | None = None  # the format after an adapter is merged; None for 8 bits
    _has_adapter = False

    def _initialize(self, weights: LayerWeights, dtype: torch.dtype, precision: str) -> None:
        self._dtype, self.precision = dtype, precision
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
        """The quantized weights, with a row for each output or table entry."""
        w = self._readable_weights().w
        if w is None:
            raise ValueError(f"Linear: {_ops.NO_WEIGHTS}")
        return w

    @property
    def weight(self) -> Tensor:
        """A read-only float tensor of the shape of `qtensor`, dequantized when it is read."""
        weights, weight_id = self._active_weights()
        if weight_id is not None:
            return _weight_ids.dequantize(weight_id, weights.layout).to(self._dtype)
        if _tracing.is_traced() or _tracing.is_in_make_fx():
            return decode(weights, self._dtype)
        if self._has_adapter:
            return MergeableWeight.of(self)
        return FrozenWeight(weights, self._dtype, self.precision)

    def extra_repr(self) -> str:
        format = self._weights.header["format"] + " packed" * self._weights.pack
        return f"{super().extra_repr()}, format={format}, precision={self.precision}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, FrozenWeight) and value.weights is self._weights):
            refuse_write()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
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
                bias = self._parameters.get("bias")
                self._dtype = self._dtype if bias is None else bias.dtype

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


def _notice_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT keeps each layer that it adapts as `base_layer`, and merges by writing to its weight.

    It keeps a module of which it trains a copy as `original_module`. A frozen one would not learn.
    """
    if name == "base_layer" and isinstance(child, FrozenLayer):
        child._has_adapter = True
    elif (
        name == "original_module"
        and type(parent).__name__ == "ModulesToSaveWrapper"
        and child is not None
        and any(isinstance(module, FrozenLayer) for module in child.modules())
    ):
        raise TypeError(
            "fastq4: PEFT is to train a quantized layer's own weights, as for modules_to_save, but "
            "they cannot be trained; leave it in floats with skip"
        )


nn.modules.module.register_module_module_registration_hook(_notice_adapter)


@functools.cache
def combined_class(first: type, second: type) -> type:
    """Derives from one of our layers and a model's own class, to keep that class's methods."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # pickle cannot find it by name
        return _new_combined, (first, second), self.__getstate__()

    return type(first.__name__, (first, second), {"__reduce_ex__": reduce, "__module__": __name__})


def _new_combined(first: type, second: type) -> object:
    """Stored pickles refer to this function."""
    return object.__new__(combined_class(first, second))


def as_weights(layer: str, name: str, w: Any, ndim: int = 2) -> QTensor:
    """Returns `w` as a QTensor. A float array, as `load` gives, is wrapped in a dense format."""
    if isinstance(w, Transposed):
        raise TypeError(
            f"{layer}: {name} is a transposed QTensor, but must be stored as (out_features, "
            "in_features); pass it without .T, or quantize the transposed floats"
        )
    wanted = "a matrix" if ndim == 2 else "a stack of matrices"
    if not isinstance(w, QTensor):
        array = array_to_keep(layer, name, w)
        check_weight_dtype(layer, name, w, array.dtype)
        if array.ndim < 2:
            raise ValueError(f"{layer}: {name} must be {wanted}, but has shape {array.shape}")
        dtype = dense_dtype(array.dtype) if array.itemsize < 8 else FLOAT32
        array = np.ascontiguousarray(array, dtype)
        w = QTensor.from_buffer(array, DENSE_FORMATS[type_letter(dtype)].name, array.shape)
    if ndim == 2 and w.ndim != 2:
        raise ValueError(
            f"{layer}: {name} is a stack of shape {w.shape}; take one matrix with w[e]"
        )
    if w.ndim != ndim:
        raise ValueError(f"{layer}: {name} must be {wanted}, but has shape {w.shape}")
    return w
