"""Writes the quantized model as a folder that mlx-lm runs."""

import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import QTensor
from ..._core.arrays import Array
from ..._core.formats import BFLOAT16_BITS
from ..._files.atomic import atomic_write
from ..._files.mapping import release_pages
from .._metadata import read_json
from .._sources import TOKENIZER_FILES
from .source import FloatModel, Slot, as_float_array

_TYPES = {"f4": "F32", "f2": "F16", "u2": "BF16", "u4": "U32"}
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
        self._path, self._model, names = path, model, model.config.names
        matrices = {f"{name}.weight" for name in (names.head, *map(self._module, model.slots))}
        kept = (name for name in model.tensors if not (name in matrices or names.is_ignored(name)))
        is_bfloat16 = model.decoder.embedding.format == "bf16"
        self._others = {name: _as_array(model.tensors[name], is_bfloat16) for name in kept}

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
        with tempfile.TemporaryDirectory(prefix=".fastq4-", dir=target.parent) as temporary:
            (folder := Path(temporary, "model")).mkdir()
            _write_safetensors(folder / "model.safetensors", arrays)
            (folder / "config.json").write_text(json.dumps(self._config(encodings), indent=2))
            for name in (*TOKENIZER_FILES, "generation_config.json"):
                if (self._model.path / name).is_file():
                    (folder / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(self._model.path / name, folder / name)
            folder.replace(target)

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
        fused = {fields: name for name, fields in names.fused.items()}
        return (
            f"{names.layers}.{slot.layer}.{fused.get(slot.fields, names.modules[slot.fields[0]])}"
        )


def _as_array(tensor: QTensor | Array, is_bfloat16: bool) -> Array:
    """`load` widens bfloat16 vectors. As float32, they would make MLX run the model in float32."""
    if isinstance(tensor, QTensor):
        return as_float_array(tensor)
    if is_bfloat16 and tensor.dtype == np.float32 and not (tensor.view(np.uint32) & 0xFFFF).any():
        return (tensor.view(np.uint32) >> 16).astype(np.uint16)
    return tensor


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
