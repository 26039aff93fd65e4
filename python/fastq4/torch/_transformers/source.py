"""`Source`: presents a checkpoint that `fastq4.load` opened as a state dict for transformers."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ..._core.arrays import Array, Shape, owner_of
from ..._core.fallbacks import FLOAT_FORMATS
from ..._core.formats import formats
from ..._files.checkpoint import Checkpoint, RawTensor
from ..._files.errors import quoted
from ..._files.mapping import is_mapped, release_pages
from ..._ops.quantize import dequantize
from ..._tensor.columns import make_columns
from ..._tensor.qtensor import QTensor, wrap
from ..._tensor.stacks import reshape
from .._layer import as_weights
from .._plan import Slot
from .._state_dict import KEYS
from . import experts, saved
from .rows import RowTable, is_stand_in, keeps_rows

_INTEGERS = ("u8", "i8", "u32", "i32")  # in which other libraries pack their codes


class _Lazy:
    """Acts as one of safetensors' slices: transformers calls `[...]` and `to` when it needs it."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make

    def __getitem__(self, key: object) -> _Lazy:
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        tensor = self._make()
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


class Source:
    """`state_dict` is filled by `prepare`, once transformers has built the model."""

    def __init__(
        self, checkpoint: Checkpoint, *, is_saved: bool = False, keeps_floats: bool = False
    ) -> None:
        self.checkpoint, self.table = checkpoint, RowTable()
        self.state_dict: dict[str, _Lazy] = {}
        self._is_saved = is_saved  # whether fastq4's layers wrote it
        self.keeps_floats = keeps_floats  # whether they stay floats, whatever the config's format
        self._column_orders: dict[str, Array] = {}
        arrays = (e.data for e in checkpoint._entries.values() if isinstance(e, RawTensor))
        self._maps = {owner_of(array) for array in arrays if is_mapped(array)}

    def __deepcopy__(self, memo: object) -> Source:
        return self  # transformers copies the config, which brings this to the quantizer

    def release(self) -> None:
        """Drops the files' pages, so that they and their packed copies do not add up."""
        for pages in self._maps:
            release_pages(np.frombuffer(pages, np.uint8))  # type: ignore[call-overload]

    def read(self, name: str) -> QTensor | Array:
        """Unlike the checkpoint, it does not keep a layer that it converts."""
        tensor = self.checkpoint[name]
        del self.checkpoint._built[name]
        return tensor

    def floats(self, name: str) -> Tensor:
        tensor = self.read(name)
        array = dequantize(tensor) if isinstance(tensor, QTensor) else np.array(tensor)
        self.release()
        return torch.from_numpy(array.reshape(self.checkpoint._entries[name].shape))

    def stand_in(self, name: str, slot: Slot | None = None) -> Tensor | None:
        """Returns None for what is not a matrix, or for floats that `slot` must transpose."""
        entry = self.checkpoint._entries[name]
        is_float = entry.format in FLOAT_FORMATS
        if len(entry.shape) not in (2, 3) or entry.format not in formats(readable=True):
            return None
        if entry.format in ("f32", "f64") or (is_float and slot and slot.is_transposed):
            return None
        return self._number_rows(name)

    def _number_rows(self, name: str) -> Tensor:
        shape = self.checkpoint._entries[name].shape
        return self.table.add(shape, lambda: as_weights("load", name, self.read(name), len(shape)))

    def gather(self, name: str, stand_in: Tensor) -> QTensor:
        w = self.table.gather(stand_in)
        if (order := self._column_orders.get(name)) is None:
            return w
        return wrap(w._matrix, w.shape, columns=make_columns(w.shape[-1], order, None))

    def prepare(self, model: Any, conversions: list[Any], slots: Mapping[str, Slot]) -> list[Any]:
        """Returns the conversions that transformers is to apply."""
        if self._is_saved:
            conversions = only_renamings(conversions)
        elif any(".switch_mlp." in name for name in self.checkpoint):
            conversions = _mlx_experts() + conversions
        router = Router(model, conversions)
        done = set(self.checkpoint._parts)
        if model.config.model_type == "gpt_oss" and any(
            ".gate_proj." in n for n in self.checkpoint
        ):
            done |= self.add_experts(experts.GPT_OSS_IN_MLX, router, slots)
        for name in self.checkpoint:
            if self._is_saved:
                if not self._add_saved(name, router, slots):
                    self.state_dict[name] = _Lazy(functools.partial(self.floats, name))
            elif name not in done:
                # `load` calls each quantized tensor a weight, but experts are bare parameters.
                key = name.removesuffix(".weight")
                is_bare = name != key and router.route(key)[0] in router.parameters
                self.add(key if is_bare else name, name, router, slots)
        return conversions

    def add(self, key: str, name: str, router: Router, slots: Mapping[str, Slot]) -> None:
        """Offers the checkpoint's tensor `name` as `key`: quantized, if its layer can take that."""
        target, operations = router.route(key)
        entry, slot = self.checkpoint._entries[name], slots.get(target)
        if entry.format in _INTEGERS and router.is_matrix(key):
            raise ValueError(f"from_pretrained: {quoted(name)} is in a layout that fastq4 lacks")
        if slot and keeps_rows(operations, len(entry.shape)):
            if (stand_in := self.stand_in(name, slot)) is not None:
                for operation in operations:
                    if (order := getattr(operation, "input_permutation", None)) is not None:
                        self._column_orders[target] = order.numpy()
                self.offer(key, stand_in, slot)
                return
        elif entry.format not in FLOAT_FORMATS and router.is_transposed(target):
            self.state_dict[key] = _Lazy(lambda: self.floats(name).mT.contiguous())
            return
        self.state_dict[key] = _Lazy(functools.partial(self.floats, name))

    def add_experts(
        self, pattern: re.Pattern[str], router: Router, slots: Mapping[str, Slot]
    ) -> set[str]:
        """Offers the experts' tensors whose names match `pattern`, and returns those names."""
        matches = [match for name in self.checkpoint if (match := pattern.fullmatch(name))]

        def read(name: str) -> Tensor:
            return self.floats(name) if name.endswith(".bias") else self._number_rows(name)

        is_interleaved = router.model.config.model_type == "gpt_oss"
        for key, tensor in experts.join_experts(matches, read, is_interleaved).items():
            target = router.route(key)[0]
            self.offer(key, tensor, slots.get(target), router.is_transposed(target))
        return {match.string for match in matches}

    def offer(self, key: str, tensor: Tensor, slot: Slot | None, transpose: bool = False) -> None:
        """A stand-in that no layer can take is replaced by its values."""

        def make() -> Tensor:
            if slot or not is_stand_in(tensor):
                return tensor
            values = torch.from_numpy(dequantize(self.table.gather(tensor)))
            return values.mT.contiguous() if transpose else values

        self.state_dict[key] = _Lazy(make)

    def _add_saved(self, name: str, router: Router, slots: Mapping[str, Slot]) -> bool:
        """Returns whether `name` is a quantized layer, or one of its entries in a state dict."""
        layer, _, part = name.rpartition(".")
        entry = self.checkpoint._entries[name]
        if part == KEYS[0]:
            w = saved.read_entries(layer, self.checkpoint)
            is_stack = router.route(f"{layer}_proj")[0] in router.parameters
            name = f"{layer}_proj" if is_stack else f"{layer}.weight"
        elif part in KEYS:
            return True
        elif entry.format == "u8" and len(entry.shape) == 1 and router.is_matrix(name):
            w = saved.read_vector(name, np.asarray(self.read(name)))
        else:
            return False
        target = router.route(name)[0]
        shape: Shape = getattr(router.parameters.get(target), "shape", ())
        if len(shape) == 3 and len(w) % shape[0] == 0:  # a stack is saved as one tall matrix
            w = reshape(w, (shape[0], len(w) // shape[0], w.shape[1]))
        stand_in = self.table.add(w.shape, lambda: w)
        self.offer(name, stand_in, slots.get(target), router.is_transposed(target))
        return True


class Router:
    """Tells where transformers' loader will send a checkpoint's tensor, and through what."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        conversions = copy.deepcopy(conversions)  # matching a name changes a conversion's state
        self.model, self.parameters = model, model.state_dict()
        self._renamings = only_renamings(conversions)
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._operations = {p: c.operations for c in self._converters for p in c.source_patterns}

    def route(self, key: str) -> tuple[str, list[Any]]:
        rest = self.model.base_model_prefix, self.parameters
        target, pattern = rename_source_key(key, self._renamings, self._converters, *rest)
        if target not in self.parameters and key in self.parameters:
            return key, []
        return target, self._operations[pattern] if pattern else []

    def is_matrix(self, key: str) -> bool:
        parameter = self.parameters.get(self.route(key)[0])
        return parameter is not None and parameter.ndim > 1 and parameter.is_floating_point()

    def is_transposed(self, target: str) -> bool:
        """Whether the parameter is (..., inputs, outputs), as in GPT-2 and gpt-oss's experts."""
        if target not in self.parameters:
            return False
        module, ndim = (
            self.model.get_submodule(target.rpartition(".")[0]),
            self.parameters[target].ndim,
        )
        if ndim == 3:
            return bool(getattr(module, "is_transposed", False))
        return ndim == 2 and type(module).__name__ == "Conv1D"


def only_renamings(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, WeightRenaming)]


def _mlx_experts() -> list[Any]:
    """mlx-lm stacks each projection of the experts under a name of its own."""
    halves = ["switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight"]
    return [
        WeightRenaming("switch_mlp.down_proj.weight", "experts.down_proj"),
        WeightConverter(halves, "experts.gate_up_proj", [Concatenate(dim=1)]),
    ]
