"""Builds the decoder from a checkpoint's tensors."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import KVCache, Layer, QTensor
from .._core.arrays import Floats, Shape
from .._files.mapping import release_pages
from ._architectures import MATRICES
from ._config import Config
from ._convert import FLOAT_FORMATS, head_format, quantize_to_fit
from ._model import Decoder
from ._ternary import ROWS_PER_BYTE, round_latent, unpack

Progress = Callable[[int, int], None]  # called with (layers done, layers in all)


class DecoderBuilder:
    """Fetches each tensor by name, checks its shape, and quantizes and packs it as asked."""

    def __init__(
        self, path: Path, tensors: Mapping[str, Any], config: Config, format: str | None, pack: bool
    ) -> None:
        self._path, self._tensors, self._config = path, tensors, config
        self._format, self._pack = format, pack
        self._unused = {name for name in tensors if not re.fullmatch(config.names.ignored, name)}
        self._taken: list[Any] = []

    def build(
        self, context: int, precision: str, backend: str | None, progress: Progress
    ) -> Decoder:
        config, names, count = self._config, self._config.names, len(self._config.layers)
        progress(0, count)
        # A matrix is in memory twice while it is packed, so the largest ones are loaded first.
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(count):
            first = len(self._taken)
            layers.append(self._layer(index))
            self._release_from(first)
            progress(index + 1, count)
        norm = self._norm(names.norm, config.hidden)
        self._release_from(0)
        if self._unused:
            others = f" (and {len(self._unused) - 1} more)" if len(self._unused) > 1 else ""
            problem = f"is not part of a {config.architecture.name} model with these settings"
            raise self._error(min(self._unused), problem + others)

        dtype = "float16" if precision == "fast" else "float32"
        try:
            caches = [KVCache(context, config.kv_heads, config.head_dim, dtype) for _ in layers]
        except MemoryError:
            raise ValueError(f"load: a context of {context} does not fit in memory") from None
        return Decoder(
            embedding=embedding,
            embedding_scale=config.hidden**0.5 if config.architecture.scales_embedding else 1.0,
            layers=layers,
            caches=caches,
            norm=norm,
            eps=config.eps,
            head=head,
            precision=precision,
            backend=backend,
        )

    def _embedding_and_head(self) -> tuple[QTensor, QTensor]:
        names, name = self._config.names, f"{self._config.names.embedding}.weight"
        vocab = self._tensors[name].shape[:1] if name in self._tensors else ()
        shape = (*vocab, self._config.hidden)
        embedding, format = self._matrix(name, shape), head_format(self._format)
        if self._config.may_tie and f"{names.head}.weight" not in self._tensors:
            tied = self._prepare(name, embedding, format)
            return tied, tied
        # An untied embedding is used in place, since each token reads only one row of it.
        name = f"{names.head}.weight"
        return embedding, self._prepare(name, self._matrix(name, shape), format)

    def _layer(self, index: int) -> Layer:
        config = self._config
        hidden, inner, dim = config.hidden, config.intermediate, config.head_dim
        q_width, kv_width = config.heads * dim, config.kv_heads * dim
        rows = {"q": q_width, "k": kv_width, "v": kv_width, "gate": inner, "up": inner}
        cols = {"o": q_width, "down": inner}
        lengths = {"q_norm": dim, "k_norm": dim, "attn_sub_norm": q_width, "ffn_sub_norm": inner}

        parts: dict[str, Any] = config.layers[index]._asdict()
        for field, name in config.names.modules.items():
            module = f"{config.names.layers}.{index}.{name}"
            if field not in MATRICES:
                parts[field] = self._norm(module, lengths.get(field, hidden))
                continue
            shape = (rows.get(field, hidden), cols.get(field, hidden))
            parts[field] = self._projection(module, shape)
            if field in set(config.biases):
                parts[f"{field}_bias"] = self._vector(f"{module}.bias", shape[0])
        try:
            return Layer(
                **parts,
                heads=config.heads,
                kv_heads=config.kv_heads,
                eps=config.eps,
                activation=config.activation,
                attn_scale=config.attn_scale,
                rope_style=config.rope_style,
            )
        except ValueError as error:
            raise ValueError(f"{self._path}: {error}") from None

    def _projection(self, module: str, shape: tuple[int, int]) -> QTensor:
        name, ternary = f"{module}.weight", self._config.ternary
        if ternary is None:
            return self._prepare(name, self._matrix(name, shape), self._format)
        if ternary == "latent":
            matrix = self._convert(name, round_latent, self._matrix(name, shape))
        else:
            packed = self._take(name, (-(-shape[0] // ROWS_PER_BYTE), shape[1]))
            scale = float(self._vector(f"{module}.weight_scale", 1)[0])
            matrix = self._convert(name, unpack, packed, shape[0], scale, ternary == "divided")
        return self._prepare(name, matrix, None)

    def _prepare(self, name: str, matrix: QTensor, format: str | None) -> QTensor:
        if matrix.format in FLOAT_FORMATS and format not in (None, matrix.format):
            matrix = self._convert(name, quantize_to_fit, matrix, format)
        if not self._pack or matrix.format in FLOAT_FORMATS:  # packing does not speed up floats
            return matrix
        packed = matrix.pack()
        release_pages(matrix)
        return packed

    def _convert(self, name: str, convert: Callable[..., QTensor], *arguments: Any) -> QTensor:
        try:
            return convert(*arguments)
        except ValueError as error:
            raise self._error(name, f"cannot be converted: {error}") from None

    def _matrix(self, name: str, shape: Shape) -> QTensor:
        tensor = self._take(name, shape)
        if isinstance(tensor, QTensor):
            return tensor
        format = {"float32": "f32", "float16": "f16"}.get(tensor.dtype.name)
        if format is None:
            raise self._error(name, f"holds {tensor.dtype}, which fastq4 cannot use as weights")
        return QTensor.from_buffer(tensor, format, shape)  # a GPU can cache a QTensor's upload

    def _norm(self, module: str, length: int) -> Floats:
        return self._vector(f"{module}.weight", length) + np.float32(self._config.norm_offset)

    def _vector(self, name: str, length: int) -> Floats:
        tensor = self._take(name, (length,))
        if not isinstance(tensor, np.ndarray) or tensor.dtype.kind != "f":
            raise self._error(name, "must hold floats")
        return tensor.astype(np.float32)

    def _take(self, name: str, shape: Shape) -> Any:
        if name not in self._tensors:
            raise self._error(name, "is missing")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise self._error(name, f"has shape {tensor.shape}, but the settings imply {shape}")
        self._unused.discard(name)
        self._taken.append(tensor)
        return tensor

    def _release_from(self, first: int) -> None:
        """Releases the file pages of the tensors taken since `first`, a second time.

        Reading a tensor makes the OS map up to 2 MB around it, including pages already released.
        """
        for tensor in self._taken[first:]:
            release_pages(tensor)

    def _error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self._path}: the tensor {name!r} {problem}")
