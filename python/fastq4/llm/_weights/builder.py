"""Builds the decoder from a checkpoint's tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import Layer, QTensor
from ..._core.arrays import Floats, Shape
from ..._files.mapping import mapped_arrays, release_pages
from .._caches import new_cache
from .._config.architectures import MATRICES
from .._config.config import MAX_VOCAB, Config
from .._decoder import Decoder
from .convert import FLOAT_FORMATS, head_format, quantize_to_fit
from .ternary import ROWS_PER_BYTE, round_latent, unpack

Progress = Callable[[int, int], None]  # called with (layers done, layers in all)

_QKV = ("q", "k", "v")
_BIASED = (*_QKV, "o")  # the projections for which `Layer` takes a bias


class DecoderBuilder:
    """Fetches each tensor by name, checks its shape, and quantizes and packs it as asked."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Any],
        config: Config,
        format: str | None,
        pack: bool,
        is_mapped: bool,
    ) -> None:
        self._path, self._tensors, self._config = path, tensors, config
        self._slices: dict[str, Any] = {}  # the Q, K and V parts of fused tensors
        self._format, self._pack = format, pack
        self._taken: list[Any] = []  # the mapped tensors, whose pages are to be released
        self._is_mapped = is_mapped
        used = self._used_names()
        self._refuse_other_tensors(used)
        if not is_mapped:  # `_take` removes each from this dict, which frees it once it is packed
            self._tensors = {name: tensors[name] for name in used if name in tensors}

    def build(
        self,
        context: int,
        precision: str,
        cache_dtype: str,
        backend: str | None,
        progress: Progress,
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

        try:
            caches = [new_cache(layer, context, cache_dtype) for layer in layers]
        except MemoryError:
            raise ValueError(f"load: a context of {context} does not fit in memory") from None
        return Decoder(
            embedding=embedding,
            embedding_scale=config.hidden**0.5 if config.architecture.scales_embedding else 1.0,
            layers=layers,
            caches=caches,
            context=context,
            norm=norm,
            eps=config.eps,
            head=head,
            logit_cap=config.logit_cap,
            precision=precision,
            backend=backend,
        )

    def _used_names(self) -> set[str]:
        """The names of the tensors that the decoder needs, or uses if they are there."""
        config, names = self._config, self._config.names
        used = {f"{module}.weight" for module in (names.embedding, names.norm, names.head)}
        for index in range(len(config.layers)):
            prefix = f"{names.layers}.{index}."
            fused = self._fused_module(index)
            for field, name in names.modules.items():
                module = prefix + name
                used.add(f"{fused if fused and field in _QKV else module}.weight")
                if field in _BIASED and (config.biases is None or field in config.biases):
                    has_fused_bias = field in _QKV and f"{fused}.bias" in self._tensors
                    used.add(f"{fused if has_fused_bias else module}.bias")
                if field in MATRICES and config.ternary in ("multiplied", "divided"):
                    used.add(f"{module}.weight_scale")
        return used

    def _refuse_other_tensors(self, used: set[str]) -> None:
        """Runs on the names alone, so that a large model is refused before it is converted."""
        config, names = self._config, self._config.names
        unused = [name for name in self._tensors if not (name in used or names.is_ignored(name))]
        if unused:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            problem = f"is not part of a {config.architecture.name} model that fastq4 can run"
            raise self._error(min(unused), f"{problem} with these settings{others}")

    def _embedding_and_head(self) -> tuple[QTensor, QTensor]:
        names = self._config.names
        embedding_name, head_name = f"{names.embedding}.weight", f"{names.head}.weight"
        if self._config.may_tie and head_name not in self._tensors:
            head_name = embedding_name
        elif self._config.may_tie and embedding_name not in self._tensors:
            embedding_name = head_name

        vocab = self._tensors[embedding_name].shape[:1] if embedding_name in self._tensors else ()
        if vocab and not 1 <= vocab[0] <= MAX_VOCAB:
            raise self._error(
                embedding_name, f"has {vocab[0]} rows, but must have 1 to {MAX_VOCAB}"
            )
        shape = (*vocab, self._config.hidden)
        embedding, format = self._matrix(embedding_name, shape), head_format(self._format)
        if head_name == embedding_name:
            tied = self._prepare(head_name, embedding, format)
            return tied, tied
        # An untied embedding is used in place, since each token reads only one row of it.
        return embedding, self._prepare(head_name, self._matrix(head_name, shape), format)

    def _layer(self, index: int) -> Layer:
        config = self._config
        hidden, inner, dim = config.hidden, config.intermediate, config.head_dim
        q_width, kv_width = config.heads * dim, config.kv_heads * dim
        rows = {"q": q_width, "k": kv_width, "v": kv_width, "gate": inner, "up": inner}
        cols = {"o": q_width, "down": inner}
        lengths = {"q_norm": dim, "k_norm": dim, "attn_sub_norm": q_width, "ffn_sub_norm": inner}
        self._slice_fused_qkv(index, [rows[field] for field in _QKV])

        parts: dict[str, Any] = {}
        for field, name in config.names.modules.items():
            module = f"{config.names.layers}.{index}.{name}"
            if field not in MATRICES:
                parts[field] = self._norm(module, lengths.get(field, hidden))
                continue
            shape = (rows.get(field, hidden), cols.get(field, hidden))
            parts[field] = self._projection(module, shape)
            bias = f"{module}.bias"
            if field in _BIASED and (field in (config.biases or "") or self._has(bias)):
                parts[f"{field}_bias"] = self._vector(bias, shape[0])

        window, rope = config.layers[index]
        attn_scale = config.attn_scale
        if rope.amplitude != 1:
            attn_scale = (attn_scale or dim**-0.5) * rope.amplitude**2
        try:
            return Layer(
                **parts,
                heads=config.heads,
                kv_heads=config.kv_heads,
                eps=config.eps,
                activation=config.activation,
                attn_scale=attn_scale,
                window=window,
                rope_base=rope.base,
                rope_style=config.rope_style,
                rope_factors=None if rope.factors is None else rope.factors.astype(np.float32),
            )
        except ValueError as error:
            raise ValueError(f"{self._path}: {error}") from None

    def _fused_module(self, index: int) -> str | None:
        """The module that holds this layer's Q, K and V, if they are stored as one."""
        names = self._config.names
        module = f"{names.layers}.{index}.{names.fused_qkv}"
        return module if names.fused_qkv and f"{module}.weight" in self._tensors else None

    def _slice_fused_qkv(self, index: int, widths: list[int]) -> None:
        """Makes the parts of a fused Q, K and V available under their usual names."""
        names, fused = self._config.names, self._fused_module(index)
        for kind, cols in (("weight", (self._config.hidden,)), ("bias", ())):
            if fused and f"{fused}.{kind}" in self._tensors:
                whole, first = self._take(f"{fused}.{kind}", (sum(widths), *cols)), 0
                for field, width in zip(_QKV, widths, strict=True):
                    name = f"{names.layers}.{index}.{names.modules[field]}.{kind}"
                    self._slices[name] = whole[first : first + width]
                    first += width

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

    def _has(self, name: str) -> bool:
        return name in self._slices or name in self._tensors

    def _take(self, name: str, shape: Shape) -> Any:
        if not self._has(name):
            raise self._error(name, "is missing")
        tensor = self._slices.pop(name) if name in self._slices else self._tensors[name]
        if tensor.shape != shape:
            raise self._error(name, f"has shape {tensor.shape}, but the settings imply {shape}")
        if self._is_mapped:
            self._taken += mapped_arrays(tensor)
        elif isinstance(self._tensors, dict):
            self._tensors.pop(name, None)
        return tensor

    def _release_from(self, first: int) -> None:
        """Releases the file pages of the tensors taken since `first`, a second time.

        Reading a tensor makes the OS map up to 2 MB around it, including pages already released.
        """
        for tensor in self._taken[first:]:
            release_pages(tensor)

    def _error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self._path}: the tensor {name!r} {problem}")
