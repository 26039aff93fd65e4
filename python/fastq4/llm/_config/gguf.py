"""Reads a model's settings from the metadata of a GGUF file, as llama.cpp does.

Each key that changes llama.cpp's logits for these architectures is applied or refused here. The
other keys are ignored, unless their names say that the weights need a transform.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._files.transforms import refuse_gguf_transforms
from .._metadata import REQUIRED, MetadataReader, keys_under, section
from .._text.vocabulary import read_end_tokens
from .architectures import (
    BY_GGUF_NAME,
    GEMMA3,
    GPT_OSS,
    LLAMA,
    MATRICES,
    MIXTRAL,
    PHI3,
    Architecture,
    find_architecture,
)
from .config import (
    MAX_CONTEXT,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    Config,
    LayerAttention,
    Mixture,
    Names,
)
from .expert_layouts import GPT_OSS_IN_GGUF, IN_GGUF
from .gguf_rope import ROPE_TENSORS, read_amplitude, read_rope
from .ollama import is_ollama_gemma3, translate_gemma3
from .rope import NO_ROPE, RopeConfig

# Tensors that the logits of text do not depend on: the vision and audio encoders and their
# projector, and the heads for reranking and for sentence embeddings.
_OTHER_PARTS = ("v.", "a.", "mm.", "cls.", "dense_2.", "dense_3.")
_GEMMA3_27B_LAYERS = 62


def read_config(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> Config:
    architecture = find_architecture(
        MetadataReader(path, metadata), "general.architecture", BY_GGUF_NAME
    )
    refuse_gguf_transforms(path, metadata)
    settings = _model_settings(path, metadata, architecture)
    if architecture is LLAMA and settings.get("expert_count"):
        architecture = replace(MIXTRAL, rope_base=LLAMA.rope_base)

    count = settings.integer("block_count", most=MAX_LAYERS)
    hidden = settings.integer("embedding_length", most=MAX_WIDTH)
    heads = _size_of_every_layer(settings, "attention.head_count", count, MAX_HEADS)
    head_dim = settings.integer("attention.key_length", hidden // heads, most=MAX_HEAD_DIM)
    context = settings.integer("context_length", most=MAX_CONTEXT)
    _refuse_unsupported(settings, head_dim)

    rope = read_rope(settings, architecture, tensors, head_dim, context)
    attn_scale = settings.optional_number("attention.scale")
    logit_cap = None
    if architecture is GEMMA3:
        logit_cap = settings.optional_number("final_logit_softcapping")
        # The 27B model has a different scale, which llama.cpp infers from the number of layers.
        if attn_scale is None and count == _GEMMA3_27B_LAYERS:
            attn_scale = (hidden / heads) ** -0.5
    intermediate = _size_of_every_layer(settings, "feed_forward_length", count, MAX_WIDTH)

    return Config(
        architecture=architecture,
        names=_tensor_names(architecture),
        hidden=hidden,
        intermediate=intermediate,
        mixture=_read_mixture(settings, architecture, count, intermediate),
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
    return tensor in ROPE_TENSORS or is_other_part or tensor.endswith(".input_scale")


def _tensor_names(architecture: Architecture) -> Names:
    return Names(
        embedding="token_embd",
        norm="output_norm",
        head="output",
        layers="blk",
        modules={field: name for field, (_, name) in {**MATRICES, **architecture.norms}.items()},
        is_ignored=_is_ignored,
        fused={"attn_qkv": ("q", "k", "v")} | {name: each for _, name, each in architecture.fused},
        expert_layouts=GPT_OSS_IN_GGUF if architecture is GPT_OSS else IN_GGUF,
        sinks="attn_sinks.weight",
    )


def _read_mixture(
    settings: MetadataReader, architecture: Architecture, count: int, intermediate: int
) -> Mixture | None:
    if not architecture.has_experts:
        settings.only("expert_count", 0)
        return None
    experts = settings.integer("expert_count", most=MAX_EXPERTS)
    top_k = settings.integer("expert_used_count", most=experts)
    width = _size_of_every_layer(
        settings, "expert_feed_forward_length", count, MAX_WIDTH, intermediate
    )
    return Mixture(experts, top_k, width, True, range(count))


def _refuse_unsupported(settings: MetadataReader, head_dim: int) -> None:
    settings.only("attention.value_length", head_dim)
    settings.only("attention.causal", True)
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


def _read_layers(
    settings: MetadataReader,
    architecture: Architecture,
    count: int,
    head_dim: int,
    rope: RopeConfig,
) -> list[LayerAttention]:
    full = LayerAttention(None, rope)
    if period := architecture.nope_every:
        key = "attention.rope_pattern"
        has_rope = settings.get(key, [(index + 1) % period != 0 for index in range(count)])
        if not isinstance(has_rope, list) or len(has_rope) != count:
            raise settings.refusal(key, f"an array of {count} booleans")
        return [full if rotates else LayerAttention(None, NO_ROPE) for rotates in has_rope]
    if architecture.global_every is None and architecture is not PHI3:
        return [full] * count
    window = settings.integer("attention.sliding_window", 0, least=0)
    if not window or architecture is PHI3:
        return [LayerAttention(window or None, rope)] * count

    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings.only(f"{key}_swa", head_dim)
    if architecture.local_rope_base is None:
        settings.only("rope.freq_base_swa", rope.base)
    else:
        base = settings.number("rope.freq_base_swa", architecture.local_rope_base, least=1)
        rope = RopeConfig(base, amplitude=read_amplitude(settings))
    sliding = LayerAttention(window, rope)
    key = "attention.sliding_window_pattern"
    slides = settings.get(key)
    if not isinstance(slides, list):
        period = settings.integer(key, architecture.global_every, least=0)  # 0: every layer slides
        slides = [not period or (index + 1) % period != 0 for index in range(count)]
    return [sliding if i < len(slides) and slides[i] else full for i in range(count)]
