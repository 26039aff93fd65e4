"""The `HfQuantizer` that transformers calls while it loads or saves a model."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..._ops.quantize import dequantize
from ..._tensor.matrix import copied
from ..._tensor.qtensor import QTensor
from .._layer import FrozenLayer, as_weights
from .._marks import GUARD, METHOD, add_guard, remove_guard
from .._operands import LayerWeights
from .._plan import Slot, convert, make_plan
from .._recipe import as_matrix, is_float
from . import saved
from .config import recipe_of
from .pages import MappedFiles
from .rows import is_stand_in
from .source import Source, only_renamings

_NOTABLE_SHARE = 0.1  # of a model's weights; if more than this stays in floats, that is logged


class _Take(ConversionOps):
    """Hands each tensor that transformers has loaded to the quantizer."""

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def __deepcopy__(self, memo: object) -> _Take:
        return self  # transformers copies a converter for each tensor

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        quantizer = self._quantizer
        tensors = {k: v[0] if isinstance(v, list) else v for k, v in input_dict.items()}
        if quantizer.pre_quantized:  # a converter's input is named by its pattern
            tensors = {context["full_layer_name"]: tensors.popitem()[1]}
        return {name: quantizer.take(name, tensor) for name, tensor in tensors.items()}


class Quantizer(HfQuantizer):
    """While the model loads, a *marker* is the parameter of each weight that is quantized.

    It is one int64, broadcast to the weight's shape, since models read that as they initialize.
    """

    quantization_config: Any

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._recipe = recipe_of(quantization_config)
        self._source: Source | None = vars(quantization_config).pop("source", None)
        self._slots: dict[str, Slot] = {}
        self._taken: dict[str, tuple[LayerWeights, Tensor]] = {}  # with the marker, by name
        self._error: Exception | None = None
        self._ties: dict[str, str] = {}

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else ()
        if others := {str(place) for place in places} - {"cpu"}:
            raise ValueError(f"Fastq4Config: the layers take CPU tensors, not {min(others)!r}")

    def update_device_map(self, device_map: Any) -> None:
        return None  # also for "auto", which would count the weights as floats

    def update_attn_implementation(self, config: Any) -> Any:
        remove_guard(config)
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._ties = dict(model.all_tied_weights_keys)
        self._tied_to = defaultdict(list)
        for name, source in self._ties.items():
            self._tied_to[source].append(name)
        self._files = MappedFiles(kwargs.get("checkpoint_files") or ())
        recipe = self._recipe
        self._slots, self._reasons = make_plan(model, recipe, ties=self._ties, any_width=True)
        self._dtypes = {name: slot.parameter.dtype for name, slot in self._slots.items()}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self._source is not None:
            return self._source.prepare(model, weight_conversions, self._slots)
        if not self.pre_quantized:
            return weight_conversions
        readers = [WeightConverter(f"{end}$", end, [_Take(self)]) for end in ("weight", "_proj")]
        return only_renamings(weight_conversions) + readers

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._slots

    def get_quantize_ops(self) -> ConversionOps:
        return _Take(self)

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """Returns the parameter for a loaded tensor: a marker, or floats."""
        slot = self._slots.get(name)
        if slot is None:
            if self._source is None or not is_stand_in(tensor):
                return tensor
            return torch.from_numpy(dequantize(self._source.gather(name, tensor)))
        if tensor.is_floating_point() and tensor.shape != slot.parameter.shape:
            del self._slots[name]  # transformers then reports the mismatch
            return tensor
        try:
            w = None if self._error else self._quantized(name, slot, tensor)
        except (TypeError, ValueError) as error:  # transformers would raise one with no cause
            w, self._error = None, error
        if w is None:
            return _marker(0, slot) if self._error else tensor

        weights = self._layer_weights(w)
        self._files.consumed(tensor.nbytes)
        if self._source is not None:
            self._source.release()
        # A checkpoint may hold both of two tied weights. transformers ties them if they are equal.
        group = self._ties.get(name, name)
        tied = (self._taken.get(key) for key in (group, *self._tied_to[group]))
        same = next((each for each in tied if each and _are_equal(each[0], weights)), None)
        self._taken[name] = same or (weights, _marker(len(self._taken), slot))
        return self._taken[name][1]

    def _quantized(self, name: str, slot: Slot, tensor: Tensor) -> QTensor | None:
        """Returns None if the layer is to keep `tensor`."""
        w = None
        if self._source is not None and is_stand_in(tensor):
            w = self._source.gather(name, tensor)
            _check_shape(name, w.shape, slot.shape)
        elif self.pre_quantized and tensor.dtype == torch.uint8:
            w = saved.read_vector(name, tensor.ravel().numpy())
            _check_shape(name, w.shape, as_matrix(slot.shape))
            if is_float(w) or not self._recipe.pack:  # transformers owns the vector's memory
                w = w._with_matrix(copied(w._matrix), is_packed=False)
        elif not tensor.is_floating_point():
            raise ValueError(f"{name} holds {tensor.dtype}, in a layout that fastq4 cannot read")
        if w is not None and not is_float(w):
            return w
        if reason := self._why_floats(slot):
            self._reasons[slot.layer] = reason
            return w
        values = slot.oriented(tensor) if w is None else w
        return self._recipe.quantize(slot.layer, values, slot.is_table)

    def _why_floats(self, slot: Slot) -> str | None:
        config = self.quantization_config
        if config.format is None and not (slot.is_table and config.embedding_format):
            return "the checkpoint holds it in floats, and no format was given"
        keeps_floats = self.pre_quantized or (self._source and self._source.keeps_floats)
        unfit = self._recipe.why_unfit(slot.shape[-1], slot.is_table)
        return unfit or ("it was saved in floats" if keeps_floats else None)

    def _layer_weights(self, w: QTensor) -> LayerWeights:
        if is_float(w) and w.ndim == 2:  # packing would only copy it
            return LayerWeights.of(w)
        return self._recipe.layer_weights(w)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._error is not None:
            raise self._error
        # transformers has given each tied layer the marker of its twin.
        names = {marker.data_ptr(): name for name, (_, marker) in self._taken.items()}
        loaded = {}
        for name, slot in self._slots.items():
            if origin := names.get(slot.parameter.data_ptr()):
                loaded[name] = self._taken[origin][0]
                if reason := self._reasons.get(self._slots[origin].layer):
                    self._reasons[slot.layer] = reason
        converted = {self._slots[name].layer for name in loaded}
        for name, slot in self._slots.items():
            if name in loaded:
                continue
            if slot.layer in converted:  # the other stack of the same experts is quantized
                w = as_weights("Experts", name, slot.oriented(slot.parameter.detach()), 3)
                loaded[name] = self._recipe.layer_weights(w)
            else:
                why = self._why_floats(slot) or "the checkpoint has no quantized weights for it"
                self._reasons.setdefault(slot.layer, why)
        convert(((self._slots[n], w, self._dtypes[n]) for n, w in loaded.items()), self._recipe)
        for module in model.modules():
            if isinstance(module, FrozenLayer):
                module.merge_format = self.quantization_config.merge_format
        _forget_ties(model, loaded)

        model._weight_conversions = []  # save under the model's own names, with experts fused
        add_guard(model.config)
        layers = (name for name, _ in model.named_modules(remove_duplicate=False))
        model.left_in_floats = {n: self._reasons[n] for n in layers if n in self._reasons}
        if self.quantization_config.format is not None and not self.pre_quantized:
            _log_floats(model, set(loaded.values()))
        self._slots, self._taken, self._source = {}, {}, None
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return saved.state_dict_to_save(model, self._ties), {}

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _marker(number: int, slot: Slot) -> Tensor:
    return torch.tensor(number).expand(slot.parameter.shape)


def _are_equal(first: LayerWeights, second: LayerWeights) -> bool:
    planes = zip(first.arguments[:3], second.arguments[:3], strict=True)
    return first.layout == second.layout and all(
        a is None or b is None or np.array_equal(a.numpy(), b.numpy()) for a, b in planes
    )


def _check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise ValueError(
            f"{name} has shape {found} in the checkpoint, but the model needs {wanted}"
        )


def _forget_ties(model: Any, quantized: dict[str, LayerWeights]) -> None:
    """The layers share their weights already, and `tie_weights` would look for parameters."""
    found = [
        (name, module, module.get_expanded_tied_weights_keys())
        for name, module in model.named_modules()
        if hasattr(module, "get_expanded_tied_weights_keys")
    ]
    for name, module, ties in found:
        everywhere = module.all_tied_weights_keys
        gone = {key for key in ties | everywhere if f"{name}.{key}".lstrip(".") in quantized}
        module._tied_weights_keys = {a: b for a, b in ties.items() if a not in gone}
        module.all_tied_weights_keys = {a: b for a, b in everywhere.items() if a not in gone}


def _log_floats(model: Any, quantized: set[LayerWeights]) -> None:
    floats = sum(parameter.numel() for parameter in model.parameters())
    share = floats / (floats + sum(math.prod(each.header["shape"]) for each in quantized))
    if share > _NOTABLE_SHARE and model.left_in_floats:
        logging.getLogger("fastq4").warning(
            "fastq4: %.0f%% of the weights stay in floats; model.left_in_floats says why",
            100 * share,
        )


register_quantizer(METHOD)(Quantizer)
ALL_EXPERTS_FUNCTIONS.register(GUARD, ALL_EXPERTS_FUNCTIONS["grouped_mm"])
