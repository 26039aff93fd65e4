"""Reads the config.json of a Hugging Face or MLX folder, as transformers or mlx-lm does.

Each key that changes their logits for these architectures is applied or refused here. The other
keys are ignored.
"""

from collections.abc import Collection
from pathlib import Path

from ..._files.quantized.settings import check_settings
from ..._files.transforms import refuse_adapter
from .._metadata import MetadataReader, read_json
from .._text.tokenizer_files import read_end_tokens
from . import folder_checks
from .architectures import BY_MODEL_TYPE, LLAMA, MISTRAL, MISTRAL3, Architecture, find_architecture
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
)
from .rope import NO_ROPE
from .transformers_rope import FULL, SLIDING, read_ropes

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
_MLX_READS_ROPE_STYLE = ("llama", "mistral", "qwen2", "bitnet")
_MISTRAL3_TEXT_MODELS = {"mistral": MISTRAL, "ministral": MISTRAL, "ministral3": MISTRAL3}


def read_config(folder: Path, tensors: Collection[str] = (), saved_by_mlx: bool = False) -> Config:
    """Without `tensors` it only checks the settings, which is possible before the download."""
    refuse_adapter(folder)
    path = folder / "config.json"
    values = read_json(path)
    outer = MetadataReader(path, values)
    architecture = find_architecture(outer, "model_type", BY_MODEL_TYPE)
    if values["model_type"] == "mistral3":
        text = outer.section("text_config", {"model_type": "mistral"})
        architecture = find_architecture(text, "model_type", _MISTRAL3_TEXT_MODELS)
    is_multimodal = values["model_type"] in ("gemma3", "mistral3")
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
    has_rope = _read_layers_with_rope(settings, architecture)
    windows = _read_windows(settings, architecture, is_mlx, has_rope)
    full, sliding, has_dynamic_rope = read_ropes(settings, architecture, head_dim, context)
    layers = [
        LayerAttention(window, (sliding if window else full) if rotates else NO_ROPE)
        for window, rotates in zip(windows, has_rope, strict=True)
    ]
    attn_scale = logit_cap = None
    if "query_pre_attn_scalar" in reads:
        attn_scale = settings.number("query_pre_attn_scalar") ** -0.5
    if "final_logit_softcapping" in reads and not is_multimodal:  # that class never applies it
        logit_cap = settings.optional_number("final_logit_softcapping")
    activation = architecture.activation
    for key in reads & {"hidden_act", "hidden_activation"}:
        activation = settings.choice(key, _ACTIVATIONS, architecture.defaults[key])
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
        layers=layers,
        trained_context=context,
        eps=settings.number("rms_norm_eps", least=0),
        activation=activation,
        attn_scale=attn_scale,
        biases="qkvo" if has_biases else architecture.biases,
        logit_cap=logit_cap,
        has_dynamic_rope=has_dynamic_rope,
        long_rope_by_length=True,
        mixture=_read_mixture(settings, len(layers), reads) if architecture.has_experts else None,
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
    for key in ("mlp_bias", "use_bidirectional_attention", "swiglu_alpha", "swiglu_limit"):
        if key in architecture.defaults:
            settings.only(key, architecture.defaults[key])
    settings.only("is_causal", True)
    if settings.get("per_layer_config"):
        raise settings.error("per_layer_config", "is set, but fastq4 needs layers of one kind")
    if outer.get("model_file"):
        raise outer.error("model_file", "names code that defines the model, and fastq4 runs none")
    usual_files = ("model.safetensors", "model.safetensors.index.json")
    outer.choice("transformers_weights", dict.fromkeys(usual_files), usual_files[0])


def _read_mixture(settings: MetadataReader, count: int, reads: Collection[str]) -> Mixture:
    key = "num_local_experts" if settings.get("num_experts") is None else "num_experts"
    experts = settings.integer(key, most=MAX_EXPERTS)
    top_k = settings.integer("num_experts_per_tok", most=experts)
    width_key = "moe_intermediate_size" if "moe_intermediate_size" in reads else "intermediate_size"
    width = settings.integer(width_key, most=MAX_WIDTH)
    normalize = "norm_topk_prob" not in reads or settings.flag("norm_topk_prob")
    layers = set(range(count))
    if "decoder_sparse_step" in reads:
        step, plain = settings.integer("decoder_sparse_step"), settings.get("mlp_only_layers", [])
        if not isinstance(plain, list) or not all(type(index) is int for index in plain):
            raise settings.refusal("mlp_only_layers", "a list of layer numbers")
        layers = set(range(step - 1, count, step)).difference(plain)
    return Mixture(experts, top_k, width, normalize, layers)


def _read_layers_with_rope(settings: MetadataReader, architecture: Architecture) -> list[bool]:
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    if architecture.nope_every is None:
        return [True] * count
    period = settings.integer("no_rope_layer_interval", architecture.nope_every)
    flags = settings.get("no_rope_layers", [(index + 1) % period != 0 for index in range(count)])
    if not isinstance(flags, list) or len(flags) < count or any(f not in (0, 1) for f in flags):
        raise settings.refusal("no_rope_layers", f"a list of {count}, each 0 or 1")
    return [bool(flag) for flag in flags[:count]]  # despite the key's name, 1 means RoPE


def _read_windows(
    settings: MetadataReader, architecture: Architecture, is_mlx: bool, has_rope: list[bool]
) -> list[int | None]:
    """Each layer's sliding window, or `None` if it attends to the whole context."""
    count, reads = len(has_rope), architecture.defaults
    if "sliding_window" not in reads and not (is_mlx and architecture is LLAMA):
        return [None] * count
    has_window = settings.get("sliding_window") is not None
    if "use_sliding_window" in reads:
        has_window &= settings.flag("use_sliding_window")

    if ("layer_types" in reads or is_mlx) and (types := settings.get("layer_types")) is not None:
        known = (FULL, "attention", SLIDING) if has_window else (FULL, "attention")
        if not isinstance(types, list) or len(types) != count or any(t not in known for t in types):
            wanted = f"{FULL} or {SLIDING}" if has_window else f"{FULL}, as there is no window"
            raise settings.refusal("layer_types", f"a list of {count}, each {wanted}")
        slides = [kind == SLIDING for kind in types]
    elif architecture.global_every:
        period = architecture.global_every
        if "sliding_window_pattern" in reads:
            period = settings.integer("sliding_window_pattern", period)
        slides = [(index + 1) % period != 0 for index in range(count)]
    elif architecture.nope_every:
        slides = [has_window and not rotates for rotates in has_rope]
    elif "max_window_layers" in reads and has_window:
        first = settings.integer("max_window_layers", least=0)
        slides = [index >= first for index in range(count)]
    else:
        slides = [has_window and architecture is not LLAMA] * count
    return [settings.integer("sliding_window") if slide else None for slide in slides]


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
