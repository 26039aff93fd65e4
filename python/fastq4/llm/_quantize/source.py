"""The float model that is to be quantized, and the list of its matrices."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import QTensor
from ..._core.arrays import Array
from ..._core.fallbacks import FLOAT_FORMATS
from ..._core.formats import BFLOAT16_BITS, find_format
from ..._files.mapping import release_pages
from .._config.architectures import MATRICES
from .._load import open_checkpoint
from .._weights.builder import DecoderBuilder
from .._weights.convert import Encoding, slices_of_rows
from .stages import STAGES

_DTYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": BFLOAT16_BITS}


class Slot(NamedTuple):
    """One matrix of the output. It holds the rows of several fields if the model fuses them."""

    name: str  # in GGUF, without ".weight"
    layer: int | None
    fields: tuple[str, ...]  # of a `Layer`, or else of the `Decoder`
    rows: int
    cols: int


class FloatModel:
    """A model whose matrices are views of its files. Only the pages in use are in memory."""

    def __init__(self, path: Path, length: int) -> None:
        self.path = path
        self.tensors, self.config = tensors, config = open_checkpoint(path)
        if config.mixture or config.architecture.name.startswith("BitNet"):
            kind = "a mixture of experts" if config.mixture else "a ternary BitNet model"
            raise ValueError(f"{path} is {kind}, which llm.quantize does not support")
        builder = DecoderBuilder(path, tensors, config, None, pack=False, is_mapped=True)
        length = min(length, config.trained_context)
        decoder = builder.build(length, "float32", "float16", "cpu", lambda *_: None)
        if config.may_tie and _is_copy(decoder.head, decoder.embedding):
            decoder = dataclasses.replace(decoder, head=decoder.embedding)
        self.decoder, self.is_tied = decoder, decoder.head is decoder.embedding

        shape = decoder.embedding.shape
        both = ("embedding", "head")
        self.embedding = Slot("token_embd", None, both[: 1 + self.is_tied], *shape)
        self.head = self.embedding if self.is_tied else Slot("output", None, both[1:], *shape)
        self.layers = [list(self._layer_slots(index)) for index in range(len(decoder.layers))]
        in_layers = (slot for slots in self.layers for slot in slots)
        self.slots = list(dict.fromkeys([self.embedding, *in_layers, self.head]))
        self.matrix_weights = sum(slot.rows * slot.cols for slot in self.slots)
        self._check()

    def parts(self, slot: Slot) -> list[QTensor]:
        if slot.layer is None:
            return [getattr(self.decoder, slot.fields[0])]
        return [getattr(self.decoder.layers[slot.layer], field) for field in slot.fields]

    def array(self, slot: Slot) -> Array:
        """The matrix in its own float type. It is a copy only if the slot is fused."""
        arrays = [as_float_array(part) for part in self.parts(slot)]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

    def release(self, layer: int) -> None:
        """Drops a layer's pages of the source file from memory."""
        for slot in self.layers[layer]:
            for part in self.parts(slot):
                release_pages(part)

    def vectors(self) -> Iterator[tuple[int | None, str, Array]]:
        """The layer, field and values of each norm and bias."""
        yield None, "norm", self.decoder.norm
        fields = (*self.config.architecture.norms, *(f"{each}_bias" for each in "qkvo"))
        for index, layer in enumerate(self.decoder.layers):
            present = (field for field in fields if getattr(layer, field) is not None)
            yield from ((index, field, getattr(layer, field)) for field in present)

    def nbytes(self, slot: Slot, encoding: Encoding) -> int:
        size = find_format("quantize", encoding.format).row_bytes(slot.cols)
        if encoding.group_size:  # scales and biases have the type of the floats
            size += 2 * _element_bytes(self.parts(slot)[0]) * slot.cols // encoding.group_size
        return slot.rows * size

    def _layer_slots(self, index: int) -> Iterator[Slot]:
        fused = {fields: name for _, name, fields in self.config.architecture.fused}
        if f"blk.{index}.attn_qkv.weight" in self.tensors:
            fused[STAGES[0]] = "attn_qkv"
        for stage in STAGES:
            names: Mapping[tuple[str, ...], str] = {(each,): MATRICES[each][1] for each in stage}
            for fields, name in ({stage: fused[stage]} if stage in fused else names).items():
                shapes = [getattr(self.decoder.layers[index], field).shape for field in fields]
                rows = sum(shape[0] for shape in shapes)
                yield Slot(f"blk.{index}.{name}", index, fields, rows, shapes[0][1])

    def _check(self) -> None:
        for slot in self.slots:
            if (format := self.parts(slot)[0].format) not in FLOAT_FORMATS:
                raise ValueError(
                    f"{self.path} is already quantized: {slot.name} is {format}. "
                    "Start from the float model"
                )
        for index, field, values in self.vectors():
            if not np.isfinite(values).all():
                place = "the final norm" if index is None else f"{field} of layer {index}"
                raise ValueError(f"{self.path}: {place} holds NaN or infinity")


def as_float_array(w: QTensor) -> Array:
    return w.data.view(_DTYPES[w.format]).reshape(w.shape)


def _element_bytes(w: QTensor) -> int:
    return np.dtype(_DTYPES[w.format]).itemsize


def _is_copy(a: QTensor, b: QTensor) -> bool:
    """Some checkpoints store a tied matrix twice."""
    if a is b or a.format != b.format:
        return False
    pairs = zip(slices_of_rows(a), slices_of_rows(b), strict=True)
    is_equal = all(np.array_equal(x.data, y.data) for (_, x), (_, y) in pairs)
    release_pages(a)
    return is_equal
