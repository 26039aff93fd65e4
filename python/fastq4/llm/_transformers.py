"""Reads the config.json of a Hugging Face or MLX folder."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np

from .._core.arrays import Array, Floats
from ._architectures import BY_MODEL_TYPE, MATRICES, Architecture
from ._config import MAX_HEAD_DIM, MAX_LAYERS, Attention, Config, Names, Settings, read_json

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")

# Keys about provenance, training, sampling or storage, which do not change the logits.
_IGNORED_KEYS = r"""
    _.* | .*_token_ids? | .*version | .*dropout.* | .*dtype | unsloth.* | transformers.*
    | architectures | auto_map | model_name | name_or_path | is_llama_config | is_decoder
    | vocab_size | tokenizer_class | id2label | label2id | num_labels | quantization
    | initializer_range | pretraining_tp | gradient_checkpointing | use_cache | cache_implementation
    | (use_)?flash_att.* | attn_implementation | output_.* | return_dict.* | task_specific_params
    | do_sample | temperature | top_[kp] | typical_p | num_beam.* | num_return_sequences
    | (max|min|seq|model_max|max_sequence)_length | max_new_tokens | .*_penalty | chunk_size_.*
"""
_IGNORED_TENSORS = r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq"


def read_config(folder: Path, tensors: Collection[str] = ()) -> Config:
    path = folder / "config.json"
    values = read_json(path)
    outer = Settings(path, values)
    architecture = outer.choice("model_type", BY_MODEL_TYPE)
    if values["model_type"] == "gemma3":  # the keys outside text_config are for the vision tower
        settings = outer.section("text_config", architecture.defaults)
    else:
        settings = outer = Settings(path, values, defaults=architecture.defaults)

    hidden, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    head_dim = settings.integer("head_dim", hidden // heads, most=MAX_HEAD_DIM)
    attn_scale = None
    if "query_pre_attn_scalar" in architecture.defaults:
        attn_scale = settings.number("query_pre_attn_scalar") ** -0.5
    activation = architecture.activation
    for key in ("hidden_act", "hidden_activation"):
        if settings.get(key) is not None:
            activation = settings.choice(key, _ACTIVATIONS)
    biases = "qkvo" if settings.flag("attention_bias") else ""
    generation = folder / "generation_config.json"
    with_ends = (outer, settings, Settings(generation, read_json(generation, optional=True)))

    config = Config(
        architecture=architecture,
        names=_names(architecture, tensors),
        hidden=hidden,
        intermediate=settings.integer("intermediate_size"),
        heads=heads,
        kv_heads=settings.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        layers=_read_layers(settings, architecture, head_dim),
        trained_context=settings.integer("max_position_embeddings", 2048),
        eps=settings.number("rms_norm_eps", 1e-6, least=0),
        activation=activation,
        attn_scale=attn_scale,
        biases=architecture.biases or biases,
        may_tie=settings.flag("tie_word_embeddings"),
        end_tokens={token for each in with_ends for token in each.token_ids("eos_token_id")},
        norm_offset=architecture.norm_offset,
        ternary=_read_quantization(outer.section("quantization_config")),
    )
    if config.ternary and config.biases:
        raise outer.error("quantization_config", "is not supported together with attention biases")
    settings.only("is_causal", True)
    settings.get("model_type")
    settings.refuse_unread(_IGNORED_KEYS)
    return config


def _names(architecture: Architecture, tensors: Collection[str]) -> Names:
    body, head = "model", "lm_head"
    if "language_model.model.norm.weight" in tensors:  # the two layouts of multimodal checkpoints
        body, head = "language_model.model", "language_model.lm_head"
    elif "model.language_model.norm.weight" in tensors:
        body = "model.language_model"
    modules = {field: name for field, (name, _) in {**MATRICES, **architecture.norms}.items()}
    return Names(
        f"{body}.embed_tokens", f"{body}.norm", head, f"{body}.layers", modules, _IGNORED_TENSORS
    )


def _read_layers(settings: Settings, architecture: Architecture, head_dim: int) -> list[Attention]:
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    base, rope = architecture.rope_base, settings.section("rope_parameters")
    if settings.get("rope_theta") is not None or not settings.get("rope_parameters"):
        base = settings.number("rope_theta", base, least=1)
    if architecture.local_rope_base is not None:
        local_base = settings.number("rope_local_base_freq", architecture.local_rope_base, least=1)
        local = _read_rope(rope.section("sliding_attention"), local_base, head_dim)
        both, rope = rope, rope.section("full_attention")
        both.refuse_unread()
    if settings.get("rope_scaling"):  # the older spelling takes precedence, as in transformers
        base, rope = rope.number("rope_theta", base, least=1), settings.section("rope_scaling")
    settings.only("partial_rotary_factor", 1)
    full = _read_rope(rope, base, head_dim)
    if architecture.local_rope_base is None:
        local = full

    windows = _read_windows(settings, architecture, count)
    return [Attention(window, *(local if window else full)) for window in windows]


def _read_windows(settings: Settings, architecture: Architecture, count: int) -> list[int | None]:
    if "sliding_window" not in architecture.defaults:
        return [None] * count
    has_window = settings.get("sliding_window") is not None
    if architecture.global_every:
        period = settings.integer("sliding_window_pattern", architecture.global_every)
        slides = [(index + 1) % period != 0 for index in range(count)]
    elif "max_window_layers" in architecture.defaults:
        has_window &= settings.flag("use_sliding_window")
        first = settings.integer("max_window_layers", least=0)
        slides = [has_window and index >= first for index in range(count)]
    else:
        slides = [has_window] * count

    if "layer_types" in architecture.defaults and (types := settings.get("layer_types")):
        known = _LAYER_TYPES if has_window else _LAYER_TYPES[:1]
        if not isinstance(types, list) or len(types) != count or any(t not in known for t in types):
            raise settings.refusal("layer_types", f"a list of {count}, each {' or '.join(known)}")
        slides = [kind == "sliding_attention" for kind in types]
    return [settings.integer("sliding_window") if slide else None for slide in slides]


def _read_rope(rope: Settings, base: float, head_dim: int) -> tuple[float, Floats | None]:
    """Returns the RoPE base, and the factor that divides each pair's frequency."""
    base = rope.number("rope_theta", base, least=1)
    kinds = {"default": None, "linear": _linear_factors, "llama3": _llama3_factors}
    factors_of = rope.choice("rope_type", kinds, rope.get("type", "default"))
    frequencies = base ** (-np.arange(0, head_dim, 2) / head_dim)
    factors = None if factors_of is None else factors_of(rope, frequencies).astype(np.float32)
    rope.only("partial_rotary_factor", 1)
    rope.refuse_unread()
    return base, factors


def _linear_factors(rope: Settings, frequencies: Array) -> Array:
    return np.full_like(frequencies, rope.number("factor"))


def _llama3_factors(rope: Settings, frequencies: Array) -> Array:
    """Keeps high frequencies, divides low ones by `factor`, and interpolates between them."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refusal("high_freq_factor", f"above low_freq_factor, {low:g}")
    turns = frequencies * rope.integer("original_max_position_embeddings") / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / rope.number("factor"))


def _read_quantization(quantization: Settings) -> str | None:
    if quantization.get("quant_method") is None:  # MLX's entry has none; `fastq4.load` applies it
        return None
    quantization.only("quant_method", "bitnet")
    stored = quantization.choice(
        "linear_class", {"bitlinear": "divided", "autobitlinear": "multiplied"}, "bitlinear"
    )
    is_online = quantization.choice(
        "quantization_mode", {"offline": False, "online": True}, "offline"
    )
    quantization.only("modules_to_not_convert", ["lm_head"])
    quantization.refuse_unread("rms_norm_eps")
    return "latent" if is_online and stored == "multiplied" else stored
