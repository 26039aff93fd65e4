"""Decides which of a model's weights to quantize, and says why each of the others is left."""

from __future__ import annotations

import bisect
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .._core.arrays import Shape
from ._embedding import Embedding
from ._experts import Experts, stack_names
from ._layer import FrozenLayer, combined_class
from ._linear import Linear
from ._operands import LayerWeights
from ._ops import FLOATS
from ._recipe import Recipe

Modules = dict[str, nn.Module]

# These modules are not listed in the result. Users do not expect embeddings or convolutions to be
# quantized, and a ParametrizationList is part of a layer that is already listed.
_UNREPORTED = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, ParametrizationList)
_SKIPPED = "skip names it"


class Slot(NamedTuple):
    """A parameter that a quantized matrix, or a stack of them, can replace."""

    layer: str  # the module's name
    module: nn.Module
    key: str  # the parameter's name in the module
    kind: str
    is_transposed: bool  # whether the parameter is (..., inputs, outputs)
    shape: Shape  # (..., outputs, inputs)
    is_table: bool = False  # whether it is an embedding, or tied to one

    @property
    def parameter(self) -> Tensor:
        return getattr(self.module, self.key)

    def oriented(self, values: Tensor) -> Tensor:
        """Converts between the parameter's orientation and `shape`, in either direction."""
        return values.mT.contiguous() if self.is_transposed else values


class Plan(NamedTuple):
    slots: dict[str, Slot]  # by the parameter's full name
    reasons: dict[str, str]  # by the name of each module that stays in floats


def make_plan(
    model: nn.Module,
    recipe: Recipe,
    *,
    ties: Mapping[str, str] | None = None,
    any_width: bool = False,
) -> Plan:
    """`ties` maps parameters to those that they will be tied to, in a model that is not loaded.

    `any_width` is for weights that may be quantized already, in a format other than the recipe's.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped_modules(recipe.function, modules, recipe.skip)
    slots: dict[str, Slot] = {}
    reasons = {}
    for name, module in modules.items():
        kind = _kind_of(module)
        if kind is not None and kind in recipe.include:
            reason = _SKIPPED if id(module) in skipped else _why_unsupported(module, kind)
            found = {} if reason else _slots_of(name, module, kind)
            for slot in () if any_width else found.values():
                reason = reason or recipe.why_unfit(slot.shape[-1], slot.is_table)
            slots |= {} if reason else found
        elif (reason := _why_other(module, kind)) and id(module) in skipped:
            reason = _SKIPPED
        if reason:
            reasons[name] = reason

    parameters = {
        f"{name}.{key}".lstrip("."): value
        for name, module in modules.items()
        for key, value in (module._parameters | module._buffers).items()
        if value is not None
    }
    ties = ties or {}
    reasons |= _keep_ties(
        slots, parameters, lambda key: storage_key(parameters[ties.get(key, key)])
    )
    slots = {name: slot for name, slot in slots.items() if slot.layer not in reasons}
    return Plan(slots, {name: reasons[name] for name in modules if name in reasons})


def convert(slots: Iterable[tuple[Slot, LayerWeights, torch.dtype]], recipe: Recipe) -> None:
    """Changes each module's class, which keeps its hooks, its bias and all references to it."""
    for slot, weights, dtype in slots:
        module = slot.module
        own: type = type(module)
        if slot.key not in module._parameters:  # the module has two names
            continue
        delattr(module, slot.key)
        if slot.kind == "experts":
            if not isinstance(module, Experts):
                module.__class__ = combined_class(Experts, own)
            assert isinstance(module, Experts)
            module._add_stack(slot.key, weights, slot.shape[0], dtype, recipe.precision)
            continue
        if slot.kind != "embedding":
            module.__class__ = Linear
        elif own is nn.Embedding:
            module.__class__ = Embedding
        else:  # its forward may scale the rows that it gets from super().forward
            module.__class__ = combined_class(own, Embedding)
        assert isinstance(module, FrozenLayer)
        module._initialize(weights, dtype, recipe.precision)


def _kind_of(module: nn.Module) -> str | None:
    """Recognizes transformers' layers without importing it."""
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return "conv1d"
    # transformers' use_experts_implementation adds these attributes, and wraps forward.
    is_decorated = "is_transposed" in vars(module) and "has_gate" in vars(module)
    return "experts" if is_decorated or isinstance(module, Experts) else None


def _keys_of(module: nn.Module, kind: str) -> tuple[str, ...]:
    return stack_names(module) if kind == "experts" else ("weight",)


def _slots_of(name: str, module: nn.Module, kind: str) -> dict[str, Slot]:
    is_transposed = kind == "conv1d" or (kind == "experts" and bool(module.is_transposed))
    slots = {}
    for key in _keys_of(module, kind):
        weight = getattr(module, key)
        shape = tuple((weight.mT if is_transposed else weight).shape)
        slot = Slot(name, module, key, kind, is_transposed, shape, kind == "embedding")
        slots[f"{name}.{key}".lstrip(".")] = slot
    return slots


def _skipped_modules(function: str, modules: Modules, patterns: Iterable[str]) -> set[int]:
    """Returns the ids of the modules to skip. A pattern matches a name, or a suffix after a dot."""
    # Sorted, so that a pattern is compared only with the suffixes that start as it does.
    suffixes = sorted(
        (name[dot.start() :], name) for name in modules for dot in re.finditer(r"\.", f".{name}")
    )
    skipped: set[int] = set()
    for pattern in patterns:
        start = re.split(r"[*?[]", pattern.removeprefix("*."), maxsplit=1)[0]
        first, last = (bisect.bisect(suffixes, (key,)) for key in (start, start + "\U0010ffff"))
        candidates = {name for _, name in suffixes[first:last]}
        names = [name for name in candidates if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not names:
            raise ValueError(f"{function}: skip has {pattern!r}, but no module has such a name")
        for name in names:
            if id(modules[name]) not in skipped:
                skipped.update(map(id, modules[name].modules()))
    return skipped


def _why_unsupported(layer: nn.Module, kind: str) -> str | None:
    if isinstance(layer, FrozenLayer | Experts):
        return "it is already quantized"
    if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention reads its weight and never calls it"
    if kind == "linear" and type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than torch.nn.Linear"
    if "forward" in vars(layer) or (
        kind == "experts" and not hasattr(layer.forward, "__wrapped__")
    ):
        return "its forward was replaced"
    if kind == "embedding" and layer.max_norm is not None:
        return "its max_norm changes its weight"
    for key in _keys_of(layer, kind):
        weight = getattr(layer, key, None)
        if type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return f"its {key} is not a plain parameter"
        if not (weight.is_cpu or weight.is_meta):
            return f"it is on {weight.device}"
        if weight.dtype not in FLOATS:
            return f"its {key} is {weight.dtype}"
        if weight.ndim != (3 if kind == "experts" else 2):
            return f"its {key} has shape {tuple(weight.shape)}"
    return None


def _why_other(module: nn.Module, kind: str | None) -> str | None:
    """Returns a reason if the module has its own weight matrices, like a router."""
    keys = [
        key
        for key, value in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(value) and sum(length > 1 for length in value.shape) > 1
    ]
    if not keys or isinstance(module, (*_UNREPORTED, Experts)):
        return None
    if kind is not None:
        return f"it is a {type(module).__name__}, and include does not have {kind!r}"
    return f"it is a {type(module).__name__}, not a torch.nn.Linear, and keeps {', '.join(keys)}"


def storage_key(weight: Tensor) -> Hashable:
    """Returns a key that is equal for tied weights: one parameter, or views of the same memory."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided
    if not (is_plain and weight.data_ptr()):
        return id(weight)
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _keep_ties(
    slots: dict[str, Slot], names: Iterable[str], group_of: Callable[[str], Hashable]
) -> dict[str, str]:
    """Marks the slots that are tied to an embedding, so that they get its format.

    Returns a reason for each layer that shares its weight with one that stays in floats.
    Quantizing it would untie the weights, and use more memory instead of less.
    """
    groups = defaultdict(list)
    for name in names:
        groups[group_of(name)].append(name)
    reasons = {}
    for group in groups.values():
        floats = [name for name in group if name not in slots]
        members = [name for name in group if name in slots]
        is_table = any(slots[name].is_table for name in members)
        for name in members:
            slots[name] = slots[name]._replace(is_table=is_table)
            if floats:
                reasons[slots[name].layer] = f"its weight is tied to {floats[0]}"
    return reasons
