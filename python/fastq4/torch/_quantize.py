"""`quantize_`: replaces a model's layers with quantized ones, in place."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch import nn

from ._marks import mark_state_dict_layout
from ._operands import LayerWeights
from ._plan import Slot, convert, make_plan, storage_key
from ._recipe import Recipe


def quantize_(
    model: nn.Module,
    format: str = "q4_0",
    *,
    group_size: int | None = None,
    precision: str = "fast",
    pack: bool = True,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = ("linear",),
    fallback: bool = False,
    embedding_format: str | None = None,
) -> dict[str, str]:
    """Turns each `torch.nn.Linear` in `model` into a quantized `Linear`, in place.

    `include` is "all", or any of "linear", "conv1d" (GPT-2's), "embedding" and "experts". An
    embedding, and an output head that is tied to it, get `embedding_format`: by default, 8 bits.
    With `fallback`, a layer whose width does not fit the format gets the nearest one that does.

    Returns `{name: reason}` for each such layer that was not quantized, and for each other module
    that has a weight matrix (except embeddings and convolutions). If it raises, the model is
    unchanged.

    `skip` names layers or whole submodules to leave as they are, and may use `*`. `format` and
    `group_size` are as in `quantize`, and `precision` as in `q4_matvec`. `pack` stores the weights
    in the layout that the CPU kernels read fastest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: model must be a torch.nn.Module, not {type(model).__name__}")
    recipe = Recipe(
        "quantize_",
        format,
        group_size=group_size,
        embedding_format=embedding_format,
        precision=precision,
        pack=pack,
        skip=skip,
        include=include,
        fallback=fallback,
    )
    slots, reasons = make_plan(model, recipe)
    quantized: dict[Hashable, LayerWeights] = {}
    changes = []
    for slot in slots.values():
        key = storage_key(slot.parameter), slot.is_transposed
        if key not in quantized:
            quantized[key] = _quantize_slot(slot, recipe)
        changes.append((slot, quantized[key], slot.parameter.dtype))
    convert(changes, recipe)
    if changes:
        mark_state_dict_layout(model)
    return reasons


def _quantize_slot(slot: Slot, recipe: Recipe) -> LayerWeights:
    if slot.parameter.is_meta:
        return recipe.meta_weights(slot.shape, slot.is_table)
    try:
        w = recipe.quantize(slot.layer, slot.oriented(slot.parameter.detach()), slot.is_table)
    except ValueError as error:
        raise ValueError(f"{error}; nothing was changed") from None
    return recipe.layer_weights(w)
