"""Writes the quantized model as a GGUF file that llama.cpp runs."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import QTensor, save
from ..._core.arrays import Array
from ..._files.atomic import check_replaceable
from ..._files.gguf_header import ALIGNMENT_KEY
from ..._files.gguf_values import encode_value
from .._config.architectures import BY_GGUF_NAME, MATRICES
from .._text.tokenizer import Tokenizer
from .gguf_settings import gguf_settings
from .gguf_vocabulary import gguf_vocabulary
from .source import GGUF_EXPERTS, FloatModel, Slot

# The formats that can be written, and llama.cpp's `general.file_type` for a file mostly of each.
FILE_TYPES = {
    **{"f32": 0, "f16": 1, "bf16": 32, "q4_0": 2, "q4_1": 3, "q5_0": 8, "q5_1": 9, "q8_0": 7},
    **{"q2_k": 10, "q3_k": 11, "q4_k": 14, "q5_k": 16, "q6_k": 18, "iq4_nl": 25, "iq4_xs": 30},
    **{"tq1_0": 36, "tq2_0": 37, "mxfp4": 38},
}
_TENSOR_BYTES = 128  # more than a tensor's record in the header, and its padding
_HEADER_BYTES = 256  # more than the header's counts, and the keys that `write` adds


class GgufOutput:
    """Everything but the matrices is ready once this is made, so that errors come early."""

    def __init__(self, path: Path, model: FloatModel, tokenizer: Tokenizer | None) -> None:
        check_replaceable(path)
        self._path, self._model, self._permutes = path, model, False
        self._others: dict[str, Any]
        if model.path.is_dir():
            self._convert_folder(tokenizer)
        else:
            self._metadata = dict(model.tensors.metadata)
            self._metadata.pop(ALIGNMENT_KEY, None)
            matrices = ("token_embd", "output", *(slot.name for slot in model.slots))
            replaced = {f"{name}.weight" for name in matrices} | model.expert_tensors
            self._others = {n: model.tensors[n] for n in model.tensors if n not in replaced}
        self._others |= model.routers_and_biases("blk", GGUF_EXPERTS)

    def other_bytes(self) -> int:
        """At least the size of the file without its matrices."""
        keys = sum(8 + len(k.encode()) + len(encode_value(v)) for k, v in self._metadata.items())
        records = _TENSOR_BYTES * (len(self._others) + len(self._model.slots))
        return _HEADER_BYTES + keys + records + sum(each.nbytes for each in self._others.values())

    def arrange(self, slot: Slot, w: QTensor) -> QTensor:
        """The matrix with its rows in the file's order."""
        if self._permutes and slot.fields in (("q",), ("k",)):
            return QTensor.from_buffer(self._interleave(w.data), w.format, w.shape)
        return w

    def write(self, matrices: Mapping[Slot, QTensor]) -> None:
        weights = Counter[str]()
        for slot, w in matrices.items():
            weights[w.format] += slot.rows * slot.cols * (slot.layer is not None)
        file_type = FILE_TYPES[weights.most_common(1)[0][0]]
        added = {"general.file_type": file_type, "general.quantization_version": 2}
        tensors = {f"{slot.name}.weight": matrices[slot] for slot in self._model.slots}
        save(self._path, tensors | self._others, self._metadata | added)

    def _convert_folder(self, tokenizer: Tokenizer | None) -> None:
        folder, config, vocab = self._model.path, self._model.config, self._model.head.rows
        self._metadata, self._others = gguf_settings(folder, config, vocab)
        self._metadata["general.name"] = _model_name(folder)
        self._metadata |= gguf_vocabulary(folder, tokenizer, vocab, config.end_tokens)
        stored = BY_GGUF_NAME[self._metadata["general.architecture"]]
        self._permutes = stored.gguf_rope_style != config.rope_style
        for (layer, field), values in self._model.vectors.items():
            if layer is None:
                name = "output_norm.weight"
            elif field == "attn_sinks":
                name = f"blk.{layer}.attn_sinks.weight"
            elif field in stored.norms:
                name = f"blk.{layer}.{stored.norms[field][1]}.weight"
            else:
                name = f"blk.{layer}.{MATRICES[field.removesuffix('_bias')][1]}.bias"
            is_permuted = self._permutes and field in ("q_bias", "k_bias")
            self._others[name] = self._interleave(values) if is_permuted else values

    def _interleave(self, rows: Array) -> Array:
        """For Llama, llama.cpp's RoPE pairs neighbouring rows, and not the halves of a head."""
        halves = rows.reshape(-1, 2, self._model.config.head_dim // 2, *rows.shape[1:])
        return np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(rows.shape)


def _model_name(folder: Path) -> str:
    """A download is in Hugging Face's cache, as models--OWNER--NAME/snapshots/COMMIT."""
    folder = folder.resolve()
    is_download = folder.parent.name == "snapshots"
    return folder.parents[1].name.rpartition("--")[2] if is_download else folder.name
