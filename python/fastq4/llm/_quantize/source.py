"""The float model that is to be quantized, and the list of its matrices."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import Experts, Layer, QTensor, dequantize
from ..._core.arrays import Array, Floats, Shape
from ..._core.fallbacks import FLOAT_FORMATS
from ..._core.formats import BFLOAT16_BITS, find_format
from ..._files.mapping import release_pages
from ..._tensor import stacks
from .._config.architectures import GPT_OSS, MATRICES
from .._config.expert_layouts import GPT_OSS_IN_GGUF, PARTS, ExpertLayout
from .._load import open_checkpoint
from .._weights.builder import DecoderBuilder
from .._weights.convert import Encoding, slices_of_rows
from .stages import ATTENTION_STAGES, STAGES

_DTYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": BFLOAT16_BITS}
_LAYER_VECTORS = ("q_bias", "k_bias", "v_bias", "o_bias", "attn_sinks")  # and its norms
_EXPERT_BIASES = ("router_bias", "gate_bias", "up_bias", "down_bias")

GGUF_EXPERTS = GPT_OSS_IN_GGUF[0]  # other models have the same names, without the biases


class Slot(NamedTuple):
    """One matrix of the output. It holds the rows of several fields if the model fuses them.

    A stack of experts is one tall matrix, with each expert's rows in turn.
    """

    name: str  # in GGUF, without ".weight"
    layer: int | None
    fields: tuple[str, ...]  # of a `Layer` or its `Experts`, or else of the `Decoder`
    rows: int
    cols: int
    format: str  # in the source
    experts: int = 0

    @property
    def shape(self) -> Shape:
        if self.experts:
            return self.experts, self.rows // self.experts, self.cols
        return self.rows, self.cols

    @property
    def is_kept(self) -> bool:
        """gpt-oss was trained with its experts in MXFP4, so they are copied as they are."""
        return self.format not in FLOAT_FORMATS


class FloatModel:
    """A model whose matrices stay in its files. Only the layer in use is in memory.

    `decoder` has no layers; `layer` builds each. `length` is the most tokens that a sample has.
    """

    def __init__(self, path: Path, length: int) -> None:
        self.path = path
        self.tensors, self.config = tensors, config = open_checkpoint(path)
        if config.architecture.name.startswith("BitNet"):
            raise ValueError(f"{path} is a BitNet model, whose weights are already ternary")
        self._builder = DecoderBuilder(path, tensors, config, None, pack=False, is_mapped=True)
        length = min(length, config.trained_context)
        decoder = self._builder.build_without_layers(length, "float32", "cpu")
        if config.may_tie and _is_copy(decoder.head, decoder.embedding):
            decoder = dataclasses.replace(decoder, head=decoder.embedding)
        self.decoder, self.is_tied = decoder, decoder.head is decoder.embedding
        self.expert_tensors = self._builder.expert_tensors()

        def end_slot(name: str, *fields: str) -> Slot:
            w = getattr(decoder, fields[0])
            return self._checked(Slot(name, None, fields, w.shape[0], w.shape[1], w.format))

        if self.is_tied:
            self.embedding = self.head = end_slot("token_embd", "embedding", "head")
        else:
            self.embedding = end_slot("token_embd", "embedding")
            self.head = end_slot("output", "head")

        self._in_use: dict[int, Layer] = {}
        self.layers: list[list[Slot]] = []
        # What stays in floats, by layer and field: norms and biases, and those of the experts.
        self.vectors: dict[tuple[int | None, str], Floats] = {(None, "norm"): decoder.norm}
        self._expert_floats: dict[tuple[int, str], Floats] = {}
        for index in range(len(config.layers)):
            self.layers.append([self._checked(slot) for slot in self._layer_slots(index)])
            self._keep_floats(index)
        self._in_use.clear()
        in_layers = (slot for slots in self.layers for slot in slots)
        self.slots = list(dict.fromkeys([self.embedding, *in_layers, self.head]))
        self.matrix_weights = sum(slot.rows * slot.cols for slot in self.slots)
        floats = [*self.vectors.items(), *self._expert_floats.items()]
        self.weights = self.matrix_weights + sum(values.size for _, values in floats)
        for (layer, field), values in floats:
            if not np.isfinite(values).all():
                place = "the final norm" if layer is None else f"{field} of layer {layer}"
                raise ValueError(f"{path}: {place} holds NaN or infinity")

    def layer(self, index: int) -> Layer:
        """Only the last one is kept, since most checkpoints' experts must be copied into stacks."""
        if index not in self._in_use:
            self._in_use.clear()
            self._in_use[index] = self._builder.build_layer(index, self.decoder.context)
        return self._in_use[index]

    def parts(self, slot: Slot) -> list[QTensor]:
        if slot.layer is None:
            return [getattr(self.decoder, slot.fields[0])]
        layer = self.layer(slot.layer)
        if slot.experts:
            return [stacks.reshape(getattr(layer.experts, slot.fields[0]), (slot.rows, slot.cols))]
        return [getattr(layer, field) for field in slot.fields]

    def array(self, slot: Slot) -> Array:
        """The matrix in its own float type. It is a copy only if the slot is fused."""
        arrays = [as_float_array(part) for part in self.parts(slot)]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def release(self, layer: int) -> None:
        """Drops a layer's pages of the source file from memory."""
        for slot in self.layers[layer]:
            for part in self.parts(slot):
                release_pages(part)

    def routers_and_biases(self, layers: str, layout: ExpertLayout) -> dict[str, Floats]:
        """Those of the experts, by their names in `layout`. `layers` begins each name."""
        names = {"router": f"{layout.router}.weight", "router_bias": f"{layout.router}.bias"}
        names |= {f"{part}_bias": name for part, name in layout.biases.items()}
        floats = self._expert_floats.items()
        return {f"{layers}.{index}.{names[field]}": values for (index, field), values in floats}

    def nbytes(self, slot: Slot, encoding: Encoding) -> int:
        size = find_format("quantize", encoding.format).row_bytes(slot.cols)
        if encoding.group_size:  # scales and biases have the type of the floats
            size += 2 * np.dtype(_DTYPES[slot.format]).itemsize * slot.cols // encoding.group_size
        return slot.rows * size

    def _layer_slots(self, index: int) -> Iterator[Slot]:
        layer = self.layer(index)
        fused = {fields: name for _, name, fields in self.config.architecture.fused}
        if f"blk.{index}.attn_qkv.weight" in self.tensors:
            fused[STAGES[0]] = "attn_qkv"
        for stage in ATTENTION_STAGES if layer.experts else STAGES:
            names: Mapping[tuple[str, ...], str] = {(each,): MATRICES[each][1] for each in stage}
            for fields, name in ({stage: fused[stage]} if stage in fused else names).items():
                first, *_ = parts = [getattr(layer, field) for field in fields]
                rows = sum(map(len, parts))
                yield Slot(f"blk.{index}.{name}", index, fields, rows, first.shape[1], first.format)
        for field in PARTS if layer.experts else ():
            stack = getattr(layer.experts, field)
            count, rows, cols = stack.shape
            name = f"blk.{index}.{GGUF_EXPERTS.weights[field].removesuffix('.weight')}"
            yield Slot(name, index, (field,), count * rows, cols, stack.format, count)

    def _keep_floats(self, index: int) -> None:
        def present(owner: Layer | Experts, fields: Sequence[str]) -> dict[Any, Floats]:
            found = ((field, getattr(owner, field)) for field in fields)
            return {(index, field): values for field, values in found if values is not None}

        layer = self.layer(index)
        self.vectors |= present(layer, (*self.config.architecture.norms, *_LAYER_VECTORS))
        if layer.experts:
            self._expert_floats[index, "router"] = dequantize(layer.experts.router)
            self._expert_floats |= present(layer.experts, _EXPERT_BIASES)

    def _checked(self, slot: Slot) -> Slot:
        may_keep = slot.experts and slot.format == "mxfp4" and self.config.architecture is GPT_OSS
        if slot.is_kept and not may_keep:
            raise ValueError(
                f"{self.path} is already quantized: {slot.name} is {slot.format}. "
                "Start from the float model"
            )
        return slot


def as_float_array(w: QTensor) -> Array:
    return w.data.view(_DTYPES[w.format]).reshape(w.shape)


def _is_copy(a: QTensor, b: QTensor) -> bool:
    """Some checkpoints store a tied matrix twice."""
    if a is b or a.format != b.format:
        return False
    pairs = zip(slices_of_rows(a), slices_of_rows(b), strict=True)
    is_equal = all(np.array_equal(x.data, y.data) for (_, x), (_, y) in pairs)
    release_pages(a)
    return is_equal
