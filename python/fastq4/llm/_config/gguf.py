"""Reads a model's settings from the metadata of a GGUF file, as llama.cpp does.

Each key that changes llama.cpp's logits for these architectures is applied or refused here. The
other keys are ignored, unless their names say that the weights need a transform.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.arrays import Array
from .._metadata import REQUIRED, MetadataReader, keys_under, section
from .._text.vocabulary import read_end_tokens
from .architectures import BY_GGUF_NAME, GEMMA3, MATRICES, Architecture
from .config import (
    MAX_CONTEXT,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    TRANSFORM_WORDS,
    Config,
    LayerAttention,
    Names,
)
from .ollama import is_ollama_gemma3, translate_gemma3
from .rope import RopeConfig, linear_factors, yarn_amplitude, yarn_factors

# Tensors that the logits of text do not depend on: the vision and audio encoders and their
# projector, and the heads for reranking and for sentence embeddings.
_OTHER_PARTS = ("v.", "a.", "mm.", "cls.", "dense_2.", "dense_3.")
_SWITCHED_OFF = ("", "0", "false", "none", "off", "identity")
_GEMMA3_27B_LAYERS = 62


def read_config(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> Config:
    architecture = MetadataReader(path, metadata).choice("general.architecture", BY_GGUF_NAME)
    _refuse_transforms(MetadataReader(path, metadata))
    settings = _model_settings(path, metadata, architecture)

    count = settings.integer("block_count", most=MAX_LAYERS)
    hidden = settings.integer("embedding_length", most=MAX_WIDTH)
    heads = _size_of_every_layer(settings, "attention.head_count", count, MAX_HEADS)
    head_dim = settings.integer("attention.key_length", hidden // heads, most=MAX_HEAD_DIM)
    context = settings.integer("context_length", most=MAX_CONTEXT)
    _refuse_unsupported(settings, head_dim)

    rope = _read_rope(settings, architecture, tensors, head_dim, context)
    attn_scale = settings.optional_number("attention.scale")
    logit_cap = None
    if architecture is GEMMA3:
        logit_cap = settings.optional_number("final_logit_softcapping")
        # The 27B model has a different scale, which llama.cpp infers from the number of layers.
        if attn_scale is None and count == _GEMMA3_27B_LAYERS:
            attn_scale = (hidden / heads) ** -0.5
    modules = {field: name for field, (_, name) in {**MATRICES, **architecture.norms}.items()}

    return Config(
        architecture=architecture,
        names=Names("token_embd", "output_norm", "output", "blk", modules, _is_ignored, "attn_qkv"),
        hidden=hidden,
        intermediate=_size_of_every_layer(settings, "feed_forward_length", count, MAX_WIDTH),
        heads=heads,
        kv_heads=_size_of_every_layer(settings, "attention.head_count_kv", count, MAX_HEADS, heads),
        head_dim=head_dim,
        layers=_read_layers(settings, architecture, count, head_dim, rope),
        trained_context=context,
        eps=settings.number("attention.layer_norm_rms_epsilon", least=0),
        activation=architecture.activation,
        attn_scale=attn_scale,
        biases=None,
        logit_cap=logit_cap,
        may_tie=True,
        end_tokens=read_end_tokens(section(path, metadata, "tokenizer.ggml")),
        rope_style=architecture.gguf_rope_style,
    )


def _model_settings(
    path: Path, metadata: Mapping[str, Any], architecture: Architecture
) -> MetadataReader:
    """The keys under the architecture's name."""
    prefix = f"{metadata['general.architecture']}."
    values = keys_under(metadata, prefix)
    settings = MetadataReader(path, values, prefix)
    if architecture is not GEMMA3 or not is_ollama_gemma3(values):
        return settings
    # Ollama's YaRN has keys and defaults of its own.
    settings.choice("rope.scaling.type", dict.fromkeys(("none", "linear")), "none")
    return MetadataReader(path, translate_gemma3(values, settings.integer("block_count")), prefix)


def _is_ignored(tensor: str) -> bool:
    """An `input_scale` is for rounding the activations of an NVFP4 layer to 4 bits."""
    is_other_part = tensor.startswith(_OTHER_PARTS)
    return tensor == "rope_freqs.weight" or is_other_part or tensor.endswith(".input_scale")


def _refuse_transforms(metadata: MetadataReader) -> None:
    """Refuses adapters, and weights that were rotated or permuted before they were quantized.

    llama.cpp reads "prism.hadamard.*" and "adapter.*". Its forks choose their own prefixes, so
    the test is on the words in a key's name.
    """
    for key in metadata.unread():
        if key.startswith("tokenizer.") or not TRANSFORM_WORDS.search(key):
            continue
        value = metadata.get(key)
        if value and not (isinstance(value, str) and value.lower() in _SWITCHED_OFF):
            raise metadata.error(
                key,
                "says that the weights are an adapter or need a transform at run time, "
                "which fastq4 does not support",
            )
    if metadata.get("general.type") == "adapter":
        raise metadata.refusal("general.type", "a whole model")


def _refuse_unsupported(settings: MetadataReader, head_dim: int) -> None:
    settings.only("attention.value_length", head_dim)
    settings.only("rope.dimension_count", head_dim)
    settings.only("attention.causal", True)
    settings.only("expert_count", 0)
    settings.only("nextn_predict_layers", 0)


def _size_of_every_layer(
    settings: MetadataReader, key: str, count: int, most: int, default: Any = REQUIRED
) -> int:
    """Reads a size that is stored once, or as an array with an item for each layer."""
    sizes = settings.get(key)
    if not isinstance(sizes, list):
        return settings.integer(key, default, most=most)
    size = sizes[0] if sizes else None
    if not (isinstance(size, int) and 1 <= size <= most and sizes == [size] * count):
        raise settings.refusal(key, f"the same integer from 1 to {most} for all {count} layers")
    return size


def _read_rope(
    settings: MetadataReader,
    architecture: Architecture,
    tensors: Mapping[str, Any],
    head_dim: int,
    context: int,
) -> RopeConfig:
    """The RoPE of the layers that have no sliding window."""
    base = settings.number("rope.freq_base", architecture.rope_base, least=1)
    kind = settings.choice(
        "rope.scaling.type", {k: k for k in ("none", "linear", "yarn")}, "linear"
    )
    has_new_key = settings.get("rope.scaling.factor") is not None
    factor = settings.optional_number("rope.scaling.factor" if has_new_key else "rope.scale_linear")

    factors, amplitude = None, _read_amplitude(settings)
    if factor and kind == "linear":
        factors = linear_factors(head_dim, factor)
    elif factor and kind == "yarn":
        original = settings.integer("rope.scaling.original_context_length", 0, least=0) or context
        factors = yarn_factors(head_dim, base, factor, original)
        amplitude *= yarn_amplitude(factor)
    if "rope_freqs.weight" in tensors:
        stored = _check_stored_factors(settings.source, tensors["rope_freqs.weight"], head_dim)
        factors = stored if factors is None else factors * stored
    return RopeConfig(base, factors, amplitude)


def _read_amplitude(settings: MetadataReader) -> float:
    return settings.number("rope.scaling.attn_factor", 1.0)


def _check_stored_factors(path: Path, stored: Any, head_dim: int) -> Array:
    if stored.shape != (head_dim // 2,) or not (np.isfinite(stored) & (stored > 0)).all():
        raise ValueError(f"{path}: 'rope_freqs.weight' must hold {head_dim // 2} positive numbers")
    return np.array(stored, np.float32)


def _read_layers(
    settings: MetadataReader,
    architecture: Architecture,
    count: int,
    head_dim: int,
    rope: RopeConfig,
) -> list[LayerAttention]:
    full = LayerAttention(None, rope)
    if architecture.global_every is None:
        return [full] * count
    window = settings.integer("attention.sliding_window", 0, least=0)
    if not window:
        return [full] * count

    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings.only(f"{key}_swa", head_dim)
    base = settings.number("rope.freq_base_swa", architecture.local_rope_base, least=1)
    sliding = LayerAttention(window, RopeConfig(base, amplitude=_read_amplitude(settings)))
    key = "attention.sliding_window_pattern"
    slides = settings.get(key)
    if not isinstance(slides, list):
        period = settings.integer(key, architecture.global_every, least=0)  # 0: every layer slides
        slides = [not period or (index + 1) % period != 0 for index in range(count)]
    return [sliding if i < len(slides) and slides[i] else full for i in range(count)]
