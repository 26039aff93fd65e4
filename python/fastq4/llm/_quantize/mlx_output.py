"""Writes the quantized model as a folder that mlx-lm runs."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import QTensor
from ..._core import system
from ..._core.arrays import Array, Floats
from ..._core.formats import BFLOAT16_BITS
from ..._files import temporary
from ..._files.atomic import atomic_write
from ..._files.mapping import release_pages
from .._config.architectures import GPT_OSS, MIXTRAL, QWEN3_MOE
from .._config.expert_layouts import MLX_GPT_OSS, MLX_MIXTRAL, MLX_QWEN
from .._metadata import read_json
from .._sources import TOKENIZER_FILES
from .source import FloatModel, Slot, as_float_array

_TYPES = {"f4": "F32", "f2": "F16", "u2": "BF16", "u4": "U32"}
_EXPERTS = {QWEN3_MOE.name: MLX_QWEN, MIXTRAL.name: MLX_MIXTRAL, GPT_OSS.name: MLX_GPT_OSS}
_RECORD_BYTES = 100  # more than a tensor's entry in the header, apart from its name


class MlxOutput:
    """It has the methods of `GgufOutput`."""

    def __init__(self, path: Path, model: FloatModel) -> None:
        if not model.path.is_dir():
            raise ValueError(
                f"{model.path} is a GGUF file, but a folder for mlx-lm needs the model's "
                "Hugging Face name or folder, which has the configuration that mlx-lm reads"
            )
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise FileExistsError(f"{path} already exists; give a new or empty folder")
        if any(slot.is_kept for slot in model.slots):
            raise ValueError(
                f"{model.path} has its experts in MXFP4, which fastq4 copies only to GGUF. "
                "Choose a GGUF format, such as q8_0, for its other matrices"
            )
        self._path, self._model, names = path, model, model.config.names
        matrices = {f"{name}.weight" for name in (names.head, *map(self._module, model.slots))}
        replaced = matrices | model.expert_tensors
        kept = (name for name in model.tensors if not (name in replaced or names.is_ignored(name)))
        is_bfloat16 = model.embedding.format == "bf16"
        self._others = {name: _as_array(model.tensors[name], is_bfloat16) for name in kept}
        if layout := _EXPERTS.get(model.config.architecture.name):
            for name, values in model.routers_and_biases(names.layers, layout).items():
                self._others[name] = _narrowed(values, model.embedding.format)

    def other_bytes(self) -> int:
        """At least the size of model.safetensors without its matrices."""
        names = [*self._others, *(f"{self._module(slot)}.weight" for slot in self._model.slots * 3)]
        header = sum(_RECORD_BYTES + len(name) for name in names)
        return header + sum(each.nbytes for each in self._others.values())

    def arrange(self, slot: Slot, w: QTensor) -> QTensor:
        return w

    def write(self, matrices: Mapping[Slot, QTensor]) -> None:
        arrays, encodings = dict(self._others), {}
        for slot, w in matrices.items():
            module = self._module(slot)
            if w.scales is None or w.biases is None:  # no group size divides its width
                arrays[f"{module}.weight"] = as_float_array(w)
                continue
            arrays[f"{module}.weight"] = w.data.view(np.uint32)
            arrays[f"{module}.scales"], arrays[f"{module}.biases"] = w.scales, w.biases
            encodings[module] = (w.group_size, int(w.format[-1]))

        target = Path(os.path.realpath(self._path))
        # On Windows, what is made inside a folder from `tempfile` stays unreadable to other users.
        (folder := temporary.name_for(target)).mkdir()
        try:
            _write_safetensors(folder / "model.safetensors", arrays)
            config = json.dumps(self._config(encodings), indent=2)
            (folder / "config.json").write_text(config, encoding="utf-8")
            for name in (*TOKENIZER_FILES, "generation_config.json"):
                if (self._model.path / name).is_file():
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(self._model.path / name, folder / name)
            if target.exists():  # Windows cannot replace even an empty folder
                target.rmdir()
            system.replace(folder, target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _config(self, encodings: Mapping[str, tuple[int | None, int]]) -> dict[str, Any]:
        def settings(encoding: tuple[int | None, int]) -> dict[str, Any]:
            return {"group_size": encoding[0], "bits": encoding[1], "mode": "affine"}

        config = read_json(self._model.path / "config.json")
        config["tie_word_embeddings"] = self._model.is_tied
        for usual, _ in Counter(encodings.values()).most_common(1):
            others = {name: settings(each) for name, each in encodings.items() if each != usual}
            config["quantization"] = config["quantization_config"] = settings(usual) | others
        return config

    def _module(self, slot: Slot) -> str:
        names = self._model.config.names
        if slot.layer is None:
            return names.embedding if slot is self._model.embedding else names.head
        if slot.experts:
            name = _EXPERTS[self._model.config.architecture.name].weights[slot.fields[0]]
            return f"{names.layers}.{slot.layer}.{name.removesuffix('.weight')}"
        fused = {fields: name for name, fields in names.fused.items()}
        return (
            f"{names.layers}.{slot.layer}.{fused.get(slot.fields, names.modules[slot.fields[0]])}"
        )


def _as_array(tensor: QTensor | Array, is_bfloat16: bool) -> Array:
    if isinstance(tensor, QTensor):
        return as_float_array(tensor)
    is_widened = is_bfloat16 and tensor.dtype == np.float32  # as `load` does to vectors
    return _narrowed(tensor, "bf16") if is_widened else tensor


def _narrowed(values: Floats, format: str) -> Array:
    """In `format`, if that is exact. A float32 array would make MLX run the model in float32."""
    bits = values.view(np.uint32)
    if format == "bf16" and not (bits & 0xFFFF).any():
        return (bits >> 16).astype(np.uint16)
    if format == "f16" and np.array_equal(halves := values.astype(np.float16), values):
        return halves
    return values


def _write_safetensors(path: Path, arrays: Mapping[str, Array]) -> None:
    """The safetensors package would first copy them all into memory, and NumPy has no bfloat16."""
    arrays = {
        name: array.view(np.uint16) if array.dtype == BFLOAT16_BITS else array
        for name, array in sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0]))
    }
    header: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    offset = 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {
            "dtype": _TYPES[array.dtype.str[1:]],
            "shape": array.shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            stream.write(np.ascontiguousarray(array).data)
            release_pages(array)
