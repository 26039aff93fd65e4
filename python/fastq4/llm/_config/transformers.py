"""Reads the config.json of a Hugging Face or MLX folder, as transformers or mlx-lm does.

Each key that changes their logits for these architectures is applied or refused here. The other
keys are ignored.
"""

from collections.abc import Collection
from pathlib import Path

from ..._files.quantized.settings import check_settings
from .._metadata import MetadataReader, read_json
from .._text.tokenizer_files import read_end_tokens
from . import folder_checks
from .architectures import BY_MODEL_TYPE, LLAMA, Architecture
from .config import (
    MAX_CONTEXT,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    Config,
    LayerAttention,
)
from .rope import RopeConfig, linear_factors, llama3_factors, yarn_amplitude, yarn_factors

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "relu2": "relu2",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MLX_READS_ROPE_STYLE = ("llama", "mistral", "qwen2", "bitnet")
_ROPE_TYPES = {name: name for name in ("default", "linear", "dynamic", "llama3", "yarn")}


def read_config(folder: Path, tensors: Collection[str] = (), saved_by_mlx: bool = False) -> Config:
    """Without `tensors` it only checks the settings, which is possible before the download."""
    folder_checks.refuse_adapter(folder)
    path = folder / "config.json"
    values = read_json(path)
    outer = MetadataReader(path, values)
    architecture = outer.choice("model_type", BY_MODEL_TYPE)
    is_multimodal = values["model_type"] == "gemma3"
    if is_multimodal:  # the keys outside text_config are for the vision tower
        settings = outer.section("text_config", architecture.defaults)
    else:
        settings = outer = MetadataReader(path, values, defaults=architecture.defaults)
    is_mlx = saved_by_mlx or bool(outer.get("quantization"))
    reads = architecture.defaults.keys()

    hidden = settings.integer("hidden_size", most=MAX_WIDTH)
    heads = settings.integer("num_attention_heads", most=MAX_HEADS)
    head_dim = settings.integer("head_dim", hidden // heads, most=MAX_HEAD_DIM)
    context = settings.integer("max_position_embeddings", 2048, most=MAX_CONTEXT)
    windows = _read_windows(settings, architecture, is_mlx)
    sections = _rope_sections(settings, architecture)
    full, sliding = (_read_rope(settings, *section, head_dim, context) for section in sections)
    attn_scale = logit_cap = None
    if "query_pre_attn_scalar" in reads:
        attn_scale = settings.number("query_pre_attn_scalar") ** -0.5
    if "final_logit_softcapping" in reads and not is_multimodal:  # that class never applies it
        logit_cap = settings.optional_number("final_logit_softcapping")
    activation_key = "hidden_act" if "hidden_act" in reads else "hidden_activation"
    has_biases = "attention_bias" in reads and settings.flag("attention_bias")
    # mlx-lm's Llama ties by default and transformers' does not. It matters only without a head.
    may_tie = settings.flag("tie_word_embeddings", is_mlx)
    is_interleaved = (
        is_mlx and values["model_type"] in _MLX_READS_ROPE_STYLE and outer.flag("rope_traditional")
    )
    has_own_code = folder_checks.has_own_code(folder, outer)
    generation = folder / "generation_config.json"
    with_ends = (outer, settings, MetadataReader(generation, read_json(generation, optional=True)))

    config = Config(
        architecture=architecture,
        names=folder_checks.tensor_names(architecture, tensors, len(windows), has_own_code),
        hidden=hidden,
        intermediate=settings.integer("intermediate_size", most=MAX_WIDTH),
        heads=heads,
        kv_heads=settings.integer("num_key_value_heads", heads, most=MAX_HEADS),
        head_dim=head_dim,
        layers=[LayerAttention(window, sliding if window else full) for window in windows],
        trained_context=context,
        eps=settings.number("rms_norm_eps", least=0),
        activation=settings.choice(
            activation_key, _ACTIVATIONS, architecture.defaults[activation_key]
        ),
        attn_scale=attn_scale,
        biases="qkvo" if has_biases else architecture.biases,
        logit_cap=logit_cap,
        has_dynamic_rope=any(_rope_type(rope) == "dynamic" for rope, _ in sections),
        rope_style="interleaved" if is_interleaved else "half",
        may_tie=may_tie or (is_multimodal and outer.flag("tie_word_embeddings", True)),
        end_tokens={token for each in with_ends for token in each.token_ids("eos_token_id")}
        | read_end_tokens(folder),
        norm_offset=architecture.norm_offset,
        ternary=_read_quantization(outer, settings),
    )
    if config.ternary and config.biases:
        raise outer.error("quantization_config", "is not supported together with attention biases")
    _refuse_unsupported(outer, settings, architecture)
    if has_own_code:
        folder_checks.refuse_keys_for_own_code(settings, architecture)
    return config


def _refuse_unsupported(
    outer: MetadataReader, settings: MetadataReader, architecture: Architecture
) -> None:
    for key in ("mlp_bias", "use_bidirectional_attention"):
        if key in architecture.defaults:
            settings.only(key, False)
    settings.only("is_causal", True)
    if settings.get("per_layer_config"):
        raise settings.error("per_layer_config", "is set, but fastq4 needs layers of one kind")
    if outer.get("model_file"):
        raise outer.error("model_file", "names code that defines the model, and fastq4 runs none")
    usual_files = ("model.safetensors", "model.safetensors.index.json")
    outer.choice("transformers_weights", dict.fromkeys(usual_files), usual_files[0])


def _read_windows(
    settings: MetadataReader, architecture: Architecture, is_mlx: bool
) -> list[int | None]:
    """Each layer's sliding window, or `None` if it attends to the whole context."""
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    if "sliding_window" not in architecture.defaults and not (is_mlx and architecture is LLAMA):
        return [None] * count
    is_qwen = "max_window_layers" in architecture.defaults
    has_window = settings.get("sliding_window") is not None
    if is_qwen:
        has_window &= settings.flag("use_sliding_window")

    if (types := settings.get("layer_types")) is not None:
        known = (_FULL, "attention", _SLIDING) if has_window else (_FULL, "attention")
        if not isinstance(types, list) or len(types) != count or any(t not in known for t in types):
            wanted = f"{_FULL} or {_SLIDING}" if has_window else f"{_FULL}, as there is no window"
            raise settings.refusal("layer_types", f"a list of {count}, each {wanted}")
        slides = [kind == _SLIDING for kind in types]
    elif architecture.global_every:
        period = settings.integer("sliding_window_pattern", architecture.global_every)
        slides = [(index + 1) % period != 0 for index in range(count)]
    elif is_qwen and has_window:
        first = settings.integer("max_window_layers", least=0)
        slides = [index >= first for index in range(count)]
    else:
        slides = [has_window and architecture is not LLAMA] * count
    return [settings.integer("sliding_window") if slide else None for slide in slides]


def _rope_sections(
    settings: MetadataReader, architecture: Architecture
) -> list[tuple[MetadataReader, float]]:
    """(RoPE settings, base) for the layers with full attention, and for those with a window.

    transformers 4 writes `rope_scaling` and `rope_theta`, and transformers 5 `rope_parameters`.
    """

    def with_base(
        rope: MetadataReader, outer_key: str, default: float
    ) -> tuple[MetadataReader, float]:
        if rope.get("rope_theta") is not None:
            return rope, rope.number("rope_theta", least=1)
        return rope, settings.number(outer_key, default, least=1)

    parameters, has_scaling = settings.section("rope_parameters"), settings.get("rope_scaling")
    if architecture.local_rope_base is None:
        rope = settings.section("rope_scaling") if has_scaling else parameters
        for layer_type in (_FULL, _SLIDING):
            if rope.get(layer_type) is not None:
                raise rope.error(layer_type, f"is set, but {architecture.name} has only one RoPE")
        return [with_base(rope, "rope_theta", architecture.rope_base)] * 2

    full = parameters.section(_FULL)
    if has_scaling:  # its keys replace those of rope_parameters
        full = settings.section("rope_scaling", defaults=parameters.get(_FULL))
    return [
        with_base(full, "rope_theta", architecture.rope_base),
        with_base(
            parameters.section(_SLIDING), "rope_local_base_freq", architecture.local_rope_base
        ),
    ]


def _rope_type(rope: MetadataReader) -> str:
    key = "type" if rope.get("rope_type") is None else "rope_type"
    return rope.choice(key, _ROPE_TYPES, "default")


def _read_rope(
    settings: MetadataReader, rope: MetadataReader, base: float, head_dim: int, context: int
) -> RopeConfig:
    kind = _rope_type(rope)
    if kind == "default":
        return RopeConfig(base)
    for where in (settings, rope):  # only the scaled types read this
        where.only("partial_rotary_factor", 1)
    if kind == "dynamic":  # it changes nothing within the trained length
        return RopeConfig(base)
    if kind == "linear":
        return RopeConfig(base, linear_factors(head_dim, rope.number("factor")))

    key = "original_max_position_embeddings"
    original = settings.integer(key, rope.integer(key, context))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return RopeConfig(
            base, llama3_factors(head_dim, base, rope.number("factor"), original, low, high)
        )

    factor = rope.optional_number("factor") or context / original
    low, high = rope.optional_number("beta_slow") or 1, rope.optional_number("beta_fast") or 32
    factors = yarn_factors(head_dim, base, factor, original, low, high, rope.flag("truncate", True))
    mscale, mscale_all = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    if rope.get("attention_factor") is not None:
        return RopeConfig(base, factors, rope.number("attention_factor"))
    if mscale and mscale_all:
        return RopeConfig(
            base, factors, yarn_amplitude(factor, mscale) / yarn_amplitude(factor, mscale_all)
        )
    return RopeConfig(base, factors, yarn_amplitude(factor))


def _read_quantization(outer: MetadataReader, settings: MetadataReader) -> str | None:
    """Returns `Config.ternary`, and refuses the quantization settings that fastq4 lacks."""
    if outer.get("quantization"):  # `fastq4.load` applies MLX's, and mlx-lm then ignores any other
        return None
    where = outer if outer.get("quantization_config") else settings
    quantization = where.section("quantization_config")
    if quantization.get("quant_method") != "bitnet":
        check_settings(outer.source.parent)  # `fastq4.load` applies them
        return None
    quantization.only("use_rms_norm", False)
    unconverted = quantization.get("modules_to_not_convert", [])
    if not isinstance(unconverted, list) or not all(
        str(name).endswith(("lm_head", "embed_tokens")) for name in unconverted
    ):
        raise quantization.refusal("modules_to_not_convert", "only the head and the embedding")
    stored = quantization.choice(
        "linear_class", {"bitlinear": "divided", "autobitlinear": "multiplied"}, "bitlinear"
    )
    is_online = quantization.choice(
        "quantization_mode", {"offline": False, "online": True}, "offline"
    )
    return "latent" if is_online and stored == "multiplied" else stored
