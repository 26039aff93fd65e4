"""`quantize_`: replaces a model's linear layers with quantized ones, in place."""

from __future__ import annotations

import bisect
import fnmatch
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._calibration import quantize
from .._core.checks import choice
from .._core.formats import find_writable_format
from .._ops.products import ROUNDINGS
from .._tensor.qtensor import QTensor
from .._tensor.stored import header_of
from ._linear import Linear
from ._operands import LayerWeights
from ._ops import FLOATS

# These modules are not listed in the result. Users do not expect embeddings or convolutions to be
# quantized, and a ParametrizationList is part of a layer that is already listed.
_UNREPORTED = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, ParametrizationList)


def quantize_(
    model: nn.Module,
    format: str = "q4_0",
    *,
    group_size: int | None = None,
    precision: str = "fast",
    pack: bool = True,
    skip: str | Iterable[str] = (),
) -> dict[str, str]:
    """Turns each `torch.nn.Linear` in `model` into a quantized `Linear`, in place.

    Returns `{name: reason}` for each linear layer that was not quantized, and for each other module
    that has a weight matrix (except embeddings and convolutions). If it raises, the model is
    unchanged.

    `skip` names layers or whole submodules to leave as they are, and may use `*`. `format` and
    `group_size` are as in `quantize`, and `precision` as in `q4_matvec`. `pack` stores the weights
    in the layout that the CPU kernels read fastest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(skip, Iterable):
        raise TypeError(f"quantize_: skip must be a name or a list of names, not {skip!r}")
    choice("quantize_", "precision", precision, ROUNDINGS)
    empty = _empty_sample(format, group_size)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}

    skipped = _skipped_modules(modules, [skip] if isinstance(skip, str) else skip)
    reasons = {}
    for name, layer in layers.items():
        if reason := "skip names it" if id(layer) in skipped else _why_unsupported(layer, empty):
            reasons[name] = reason
    reasons |= _tied_layers(modules, layers.keys() - reasons.keys())
    for name, module in modules.items():
        if name not in layers and (reason := _why_not_linear(module)):
            reasons[name] = "skip names it" if id(module) in skipped else reason

    chosen = {id(layer): (name, layer) for name, layer in layers.items() if name not in reasons}
    quantized: dict[Hashable, LayerWeights] = {}
    for name, layer in chosen.values():
        if (key := _storage_key(layer.weight)) not in quantized:
            quantized[key] = _quantize_weight(name, layer.weight, empty, group_size, pack)

    # Changing the class of the existing object keeps its hooks, its bias and all references to it.
    for _, layer in chosen.values():
        weight = layer.weight
        del layer.weight
        layer.__class__ = Linear
        assert isinstance(layer, Linear)
        layer._initialize(quantized[_storage_key(weight)], weight.dtype, precision)
    return {name: reasons[name] for name in modules if name in reasons}


def _empty_sample(format: str, group_size: int | None) -> QTensor:
    """Quantizes a matrix with no rows, which validates the arguments and gives the block size."""
    find_writable_format("quantize_", format)
    try:
        return quantize(np.empty((0, 256), np.float32), format, group_size=group_size)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("quantize:", "quantize_:")) from None


def _skipped_modules(modules: dict[str, nn.Module], patterns: Iterable[str]) -> set[int]:
    """Returns the ids of the modules to skip. A pattern matches a name, or a suffix after a dot."""
    # Sorted, so that a pattern is compared only with the suffixes that start as it does.
    suffixes = sorted(
        (name[dot.start() :], name) for name in modules for dot in re.finditer(r"\.", f".{name}")
    )
    skipped: set[int] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_: skip must hold names, not a {type(pattern).__name__}")
        start = re.split(r"[*?[]", pattern.removeprefix("*."), maxsplit=1)[0]
        first, last = (bisect.bisect(suffixes, (key,)) for key in (start, start + "\U0010ffff"))
        candidates = {name for _, name in suffixes[first:last]}
        names = [name for name in candidates if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not names:
            raise ValueError(f"quantize_: skip has {pattern!r}, but no module has such a name")
        for name in names:
            if id(modules[name]) not in skipped:
                skipped.update(map(id, modules[name].modules()))
    return skipped


def _why_unsupported(layer: nn.Linear, empty: QTensor) -> str | None:
    if isinstance(layer, Linear):
        return "it is already quantized"
    if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention reads its weight and never calls it"
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than torch.nn.Linear"
    if "forward" in vars(layer):
        return "its forward was replaced"
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not a plain parameter"
    if not (weight.is_cpu or weight.is_meta):
        return f"it is on {weight.device}"
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}"
    cols, block = weight.shape[1], empty.group_size or 1
    if cols % block:
        return f"it has {cols} input features, but {empty.format} needs a multiple of {block}"
    return None


def _why_not_linear(module: nn.Module) -> str | None:
    """Returns a reason if the module has its own weight matrices, like GPT-2's `Conv1D`."""
    keys = [
        key
        for key, value in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(value) and sum(length > 1 for length in value.shape) > 1
    ]
    if not keys or isinstance(module, _UNREPORTED):
        return None
    return f"it is a {type(module).__name__}, not a torch.nn.Linear, and keeps {', '.join(keys)}"


def _storage_key(weight: Tensor) -> Hashable:
    """Returns a key that is equal for tied weights: one parameter, or views of the same memory."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided
    if not (is_plain and weight.data_ptr()):
        return id(weight)
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _tied_layers(modules: dict[str, nn.Module], candidates: set[str]) -> dict[str, str]:
    """Returns a reason for each candidate that shares its weight with a module that stays float.

    Quantizing such a layer would untie the weights, and use more memory instead of less.
    """
    float_users = defaultdict(list)
    for name, module in modules.items():
        for key, value in (module._parameters | module._buffers).items():
            if value is not None and not (key == "weight" and name in candidates):
                float_users[_storage_key(value)].append(f"{name}.{key}".lstrip("."))
    others = {
        name: float_users[_storage_key(modules[name].get_parameter("weight"))]
        for name in candidates
    }
    return {name: f"its weight is tied to {keys[0]}" for name, keys in others.items() if keys}


def _quantize_weight(
    name: str, weight: Tensor, empty: QTensor, group_size: int | None, pack: bool
) -> LayerWeights:
    if weight.is_meta:
        return LayerWeights(None, header_of(empty._matrix, tuple(weight.shape), None), pack)
    try:
        w = quantize(weight, empty.format, group_size=group_size)
    except ValueError as error:
        cause = str(error).removeprefix("quantize: ")
        raise ValueError(f"quantize_: in layer {name!r}, {cause}; nothing was changed") from None
    return LayerWeights.of(w.pack() if pack else w)
