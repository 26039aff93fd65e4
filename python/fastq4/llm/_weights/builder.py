"""Builds the decoder from a checkpoint's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import Layer, QTensor
from ..._core.arrays import Floats
from ..._core.fallbacks import head_format
from .._caches import new_cache
from .._config.architectures import MATRICES
from .._config.config import MAX_VOCAB, Config
from .._config.expert_layouts import PARTS
from .._decoder import Decoder, LongRope
from .experts import ExpertsBuilder
from .source import TensorSource
from .ternary import ROWS_PER_BYTE, round_latent, unpack

Progress = Callable[[int, int], None]  # called with (layers done, layers in all)

_BIASED = ("q", "k", "v", "o")  # the projections for which `Layer` takes a bias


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
        self._config, self._format = config, format
        self._source = source = TensorSource(path, tensors, pack, is_mapped)
        self._experts = {
            index: ExpertsBuilder(source, config, self._prefix(index))
            for index in (config.mixture.layers if config.mixture else ())
        }
        used = self._used_names()
        self._refuse_other_tensors(tensors, used)
        source.keep_only(used)

    def build(
        self,
        context: int,
        precision: str,
        cache_dtype: str,
        backend: str | None,
        progress: Progress,
    ) -> Decoder:
        count = len(self._config.layers)
        progress(0, count)
        # A matrix is in memory twice while it is packed, so the largest ones are loaded first.
        decoder, layers = self.build_without_layers(context, precision, backend), []
        for index in range(count):
            layers.append(self.build_layer(index, context))
            progress(index + 1, count)
        self._source.release_from(0)

        try:
            caches = [new_cache(layer, context, cache_dtype) for layer in layers]
        except MemoryError:
            raise ValueError(f"load: a context of {context} does not fit in memory") from None
        long_rope = self._long_rope(layers, context)
        return replace(decoder, layers=layers, long_rope=long_rope, caches=caches)

    def build_without_layers(self, context: int, precision: str, backend: str | None) -> Decoder:
        config = self._config
        embedding, head = self._embedding_and_head()
        return Decoder(
            embedding=embedding,
            embedding_scale=config.hidden**0.5 if config.architecture.scales_embedding else 1.0,
            layers=[],
            caches=[],
            context=context,
            norm=self._norm(config.names.norm, config.hidden),
            eps=config.eps,
            head=head,
            logit_cap=config.logit_cap,
            precision=precision,
            backend=backend,
        )

    def build_layer(self, index: int, context: int) -> Layer:
        first = len(self._source.taken)
        layer = self._layer(index, context)
        self._source.release_from(first)
        return layer

    def expert_tensors(self) -> set[str]:
        """The names of the tensors of all experts and their routers."""
        return {name for each in self._experts.values() for name in each.tensor_names()}

    def _long_rope(self, layers: list[Layer], context: int) -> LongRope | None:
        """If `layers` have LongRoPE's long factors, short sequences may need the other set."""
        ropes = [layer.rope for layer in self._config.layers]
        length = next((rope.original_context for rope in ropes if rope.is_long(context)), None)
        if length is None or not self._config.long_rope_by_length:
            return None
        pairs = zip(layers, ropes, strict=True)
        short = [replace(layer, rope_factors=rope.factors_for(length)) for layer, rope in pairs]
        return LongRope(length, short, layers)

    def _used_names(self) -> set[str]:
        """The names of the tensors that the decoder needs, or uses if they are there."""
        config, names = self._config, self._config.names
        used = {f"{module}.weight" for module in (names.embedding, names.norm, names.head)}
        used |= self.expert_tensors()
        for index in range(len(config.layers)):
            prefix = self._prefix(index)
            fused = {field: prefix + name for name, each in names.fused.items() for field in each}
            if config.architecture.has_sinks:
                used.add(prefix + names.sinks)
            for field, module in self._modules(index).items():
                has_bias = field in _BIASED and (config.biases is None or field in config.biases)
                for kind in ("weight", "bias") if has_bias else ("weight",):
                    is_fused = field in fused and f"{fused[field]}.{kind}" in self._source
                    used.add(f"{fused[field] if is_fused else module}.{kind}")
                if field in MATRICES and config.ternary in ("multiplied", "divided"):
                    used.add(f"{module}.weight_scale")
        return used

    def _refuse_other_tensors(self, tensors: Mapping[str, Any], used: set[str]) -> None:
        """Runs on the names alone, so that a large model is refused before it is converted."""
        config, names = self._config, self._config.names
        unused = [name for name in tensors if not (name in used or names.is_ignored(name))]
        if unused:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            problem = f"is not part of a {config.architecture.name} model that fastq4 can run"
            raise self._source.error(min(unused), f"{problem} with these settings{others}")

    def _embedding_and_head(self) -> tuple[QTensor, QTensor]:
        names, source = self._config.names, self._source
        embedding_name, head_name = f"{names.embedding}.weight", f"{names.head}.weight"
        if self._config.may_tie and head_name not in source:
            head_name = embedding_name
        elif self._config.may_tie and embedding_name not in source:
            embedding_name = head_name

        vocab = source.shape_of(embedding_name)[:1]
        if vocab and not 1 <= vocab[0] <= MAX_VOCAB:
            raise source.error(
                embedding_name, f"has {vocab[0]} rows, but must have 1 to {MAX_VOCAB}"
            )
        shape = (*vocab, self._config.hidden)
        embedding, format = source.matrix(embedding_name, shape), head_format(self._format)
        if head_name == embedding_name:
            tied = source.prepare(head_name, embedding, format)
            return tied, tied
        # An untied embedding is used in place, since each token reads only one row of it.
        return embedding, source.prepare(head_name, source.matrix(head_name, shape), format)

    def _layer(self, index: int, context: int) -> Layer:
        config, source, prefix = self._config, self._source, self._prefix(index)
        hidden, inner, dim = config.hidden, config.intermediate, config.head_dim
        q_width, kv_width = config.heads * dim, config.kv_heads * dim
        rows = {"q": q_width, "k": kv_width, "v": kv_width, "gate": inner, "up": inner}
        cols = {"o": q_width, "down": inner}
        lengths = {"q_norm": dim, "k_norm": dim, "attn_sub_norm": q_width, "ffn_sub_norm": inner}
        modules = self._modules(index)
        for fused, fields in config.names.fused.items():
            for kind, width in (("weight", (hidden,)), ("bias", ())):
                if (name := f"{prefix}{fused}.{kind}") in source:
                    source.split(name, {f"{modules[f]}.{kind}": rows[f] for f in fields}, width)

        parts: dict[str, Any] = {}
        for field, module in modules.items():
            if field not in MATRICES:
                parts[field] = self._norm(module, lengths.get(field, hidden))
                continue
            shape = (rows.get(field, hidden), cols.get(field, hidden))
            parts[field] = self._projection(module, shape)
            bias = f"{module}.bias"
            if field in _BIASED and (field in (config.biases or "") or bias in source):
                parts[f"{field}_bias"] = source.floats(bias, shape[0])
        if index in self._experts:
            parts["experts"] = self._experts[index].build(self._format)
        if config.architecture.has_sinks:
            parts["attn_sinks"] = source.floats(prefix + config.names.sinks, config.heads)
        try:
            return Layer(**parts, **self._layer_settings(index, context))
        except ValueError as error:
            raise ValueError(f"{source.path}: {error}") from None

    def _layer_settings(self, index: int, context: int) -> dict[str, Any]:
        config = self._config
        window, rope = config.layers[index]
        attn_scale, amplitude = config.attn_scale, rope.amplitude
        if amplitude != 1 and rope.dim in (None, config.head_dim):  # scaling the scores is free
            attn_scale, amplitude = (attn_scale or config.head_dim**-0.5) * amplitude**2, 1.0
        return {
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "eps": config.eps,
            "activation": config.activation,
            "attn_scale": attn_scale,
            "window": window,
            "rope_base": rope.base,
            "rope_style": config.rope_style,
            "rope_factors": rope.factors_for(context),
            "rope_dim": rope.dim,
            "rope_amplitude": amplitude,
            "temperature_scale": rope.temperature_scale if context > rope.original_context else 0.0,
            "temperature_length": rope.original_context,
        }

    def _prefix(self, index: int) -> str:
        return f"{self._config.names.layers}.{index}."

    def _modules(self, index: int) -> dict[str, str]:
        """The module of each field of a layer, apart from its experts."""
        replaced = PARTS if index in self._experts else ()
        modules = self._config.names.modules.items()
        return {
            field: self._prefix(index) + name for field, name in modules if field not in replaced
        }

    def _projection(self, module: str, shape: tuple[int, int]) -> QTensor:
        name, ternary, source = f"{module}.weight", self._config.ternary, self._source
        if ternary is None:
            return source.prepare(name, source.matrix(name, shape), self._format)
        if ternary == "latent":
            matrix = source.convert(name, round_latent, source.matrix(name, shape))
        else:
            packed = source.take(name, (-(-shape[0] // ROWS_PER_BYTE), shape[1]))
            scale = float(source.floats(f"{module}.weight_scale", 1)[0])
            matrix = source.convert(name, unpack, packed, shape[0], scale, ternary == "divided")
        return source.prepare(name, matrix, None)

    def _norm(self, module: str, length: int) -> Floats:
        offset = np.float32(self._config.norm_offset)
        return self._source.floats(f"{module}.weight", length) + offset
