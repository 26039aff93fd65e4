"""Reads a model's settings from the metadata of a GGUF file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arrays import Floats
from ._architectures import BY_GGUF_NAME, GEMMA3, MATRICES, Architecture
from ._config import MAX_HEAD_DIM, MAX_LAYERS, Attention, Config, Names, Settings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # in tokenizer.ggml.token_type

# A file has room for one end token of each kind, and often leaves out the one that ends a turn.
_END_TEXTS = {
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<eos>",
}
_IGNORED_KEYS = r"vocab_size | rope\.scaling\.(original_context_length|finetuned)"
_GEMMA3_27B_LAYERS = 62


def read_config(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> Config:
    architecture = Settings(path, metadata).choice("general.architecture", BY_GGUF_NAME)
    settings = section(path, metadata, metadata["general.architecture"])

    hidden, heads = settings.integer("embedding_length"), settings.integer("attention.head_count")
    head_dim = settings.integer("attention.key_length", hidden // heads, most=MAX_HEAD_DIM)
    layers = _read_layers(settings, architecture, _read_rope_factors(settings, tensors, head_dim))
    attn_scale = None
    if settings.get("attention.scale"):
        attn_scale = settings.number("attention.scale")
    elif architecture is GEMMA3 and len(layers) == _GEMMA3_27B_LAYERS:
        # The 27B model has a different scale, which llama.cpp infers from the number of layers.
        attn_scale = (hidden / heads) ** -0.5
    modules = {field: name for field, (_, name) in {**MATRICES, **architecture.norms}.items()}
    biases = "".join(field for field in "qkvo" if f"blk.0.{modules[field]}.bias" in tensors)

    config = Config(
        architecture=architecture,
        names=Names("token_embd", "output_norm", "output", "blk", modules, r"rope_freqs\.weight"),
        hidden=hidden,
        intermediate=settings.integer("feed_forward_length"),
        heads=heads,
        kv_heads=settings.integer("attention.head_count_kv", heads),
        head_dim=head_dim,
        layers=layers,
        trained_context=settings.integer("context_length"),
        eps=settings.number("attention.layer_norm_rms_epsilon", least=0),
        activation=architecture.activation,
        attn_scale=attn_scale,
        biases=architecture.biases or biases,
        may_tie=True,
        end_tokens=_read_end_tokens(section(path, metadata, "tokenizer.ggml")),
        rope_style=architecture.gguf_rope_style,
    )
    settings.only("attention.value_length", head_dim)
    settings.only("rope.dimension_count", head_dim)
    settings.only("attention.causal", True)
    settings.refuse_unread(_IGNORED_KEYS)
    return config


def section(path: Path, metadata: Mapping[str, Any], name: str) -> Settings:
    prefix = f"{name}."
    values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    return Settings(path, values, prefix)


def _read_rope_factors(
    settings: Settings, tensors: Mapping[str, Any], head_dim: int
) -> Floats | None:
    factors = None
    if "rope_freqs.weight" in tensors:
        stored = tensors["rope_freqs.weight"]
        if stored.shape != (head_dim // 2,) or not (np.isfinite(stored) & (stored > 0)).all():
            raise ValueError(
                f"{settings.source}: 'rope_freqs.weight' must hold {head_dim // 2} positive numbers"
            )
        factors = stored.astype(np.float32)
    is_linear = settings.choice("rope.scaling.type", {"none": False, "linear": True}, "linear")
    for key in ("rope.scaling.factor", "rope.scale_linear"):  # the second is the older name
        if settings.get(key) and is_linear:
            linear = np.full(head_dim // 2, settings.number(key), np.float32)
            return linear if factors is None else linear * factors
    return factors


def _read_layers(
    settings: Settings, architecture: Architecture, factors: Floats | None
) -> list[Attention]:
    count = settings.integer("block_count", most=MAX_LAYERS)
    base = settings.number("rope.freq_base", architecture.rope_base, least=1)
    full = Attention(None, base, factors)
    if architecture.global_every is None:
        return [full] * count

    window = settings.integer("attention.sliding_window", 0, least=0)
    local_base = settings.number("rope.freq_base_swa", architecture.local_rope_base, least=1)
    key = "attention.sliding_window_pattern"
    slides = settings.get(key)
    if not isinstance(slides, list):
        period = settings.integer(key, architecture.global_every)
        slides = [(index + 1) % period != 0 for index in range(count)]
    elif len(slides) != count:
        raise settings.refusal(key, f"a period, or a flag for each of {count} layers")
    return [Attention(window, local_base, None) if window and slide else full for slide in slides]


def _read_end_tokens(vocabulary: Settings) -> set[int]:
    ends = {
        token
        for kind in ("eos", "eot", "eom")
        for token in vocabulary.token_ids(f"{kind}_token_id")
    }
    if vocabulary.get("tokens") is not None:
        tokens, kinds = read_tokens(vocabulary)
        marked = (index for index, kind in enumerate(kinds) if kind in (CONTROL, USER_DEFINED))
        ends |= {index for index in marked if tokens[index] in _END_TEXTS}
    return ends


def read_tokens(vocabulary: Settings) -> tuple[Sequence[str], Sequence[int]]:
    """Each token's text and type."""
    tokens = vocabulary.array("tokens", str)
    if vocabulary.get("token_type") is None:
        return tokens, [NORMAL] * len(tokens)
    return tokens, vocabulary.array("token_type", int, len(tokens))
