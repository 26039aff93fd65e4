"""The supported architectures, each described by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._metadata import REQUIRED, MetadataReader

# Each table maps a field of `Layer` to (the module's name in transformers, its name in GGUF).
MATRICES = {
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "o": ("self_attn.o_proj", "attn_output"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
_PRE_NORMS = {
    "attn_norm": ("input_layernorm", "attn_norm"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
}
_HEAD_NORMS = {
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
}
_PRE_AND_POST_NORMS = {
    "attn_norm": ("input_layernorm", "attn_norm"),
    "post_attn_norm": ("post_attention_layernorm", "post_attention_norm"),
    "ffn_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "post_ffn_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
}
_SUB_NORMS = {
    "attn_sub_norm": ("self_attn.attn_sub_norm", "attn_sub_norm"),
    "ffn_sub_norm": ("mlp.ffn_sub_norm", "ffn_sub_norm"),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What is fixed for a family of models. `Config` holds what varies within the family."""

    name: str
    norms: Mapping[str, tuple[str, str]]
    biases: str = ""  # which of the projections q, k, v and o always have a bias
    activation: str = "silu"
    scales_embedding: bool = False  # whether embeddings are multiplied by sqrt(hidden)
    norm_offset: float = 0.0  # added to a folder's norm weights; a GGUF file's already include it
    rope_base: float = 10000.0
    local_rope_base: float | None = None  # set if sliding-window layers have their own RoPE base
    global_every: int | None = None  # every n-th layer has full attention; the others a window
    gguf_rope_style: str = "half"
    # Modules that hold the rows of several matrices: (name in transformers, in GGUF, fields).
    fused: tuple[tuple[str, str, tuple[str, ...]], ...] = ()
    has_experts: bool = False
    has_sinks: bool = False
    has_partial_rope: bool = False  # whether RoPE may rotate only the start of each head
    nope_every: int | None = None  # every n-th layer has no RoPE
    # transformers' defaults for config.json. A key that only some architectures read is listed
    # only for those, and is ignored in the config.json of any other.
    defaults: Mapping[str, Any]


_COMMON = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_QWEN = _COMMON | {
    "intermediate_size": 22016,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}

LLAMA = Architecture(
    name="Llama",
    norms=_PRE_NORMS,
    gguf_rope_style="interleaved",  # llama.cpp's converter permutes the rows of Q and K
    defaults=_COMMON
    | {
        "intermediate_size": 11008,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    },
)
MISTRAL = Architecture(
    name="Mistral",
    norms=_PRE_NORMS,
    defaults=_COMMON
    | {
        "intermediate_size": 14336,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "layer_types": None,
    },
)
QWEN2 = Architecture(name="Qwen2", norms=_PRE_NORMS, biases="qkv", defaults=_QWEN)
QWEN3 = Architecture(
    name="Qwen3",
    norms=_PRE_NORMS | _HEAD_NORMS,
    defaults=_QWEN | {"head_dim": 128, "attention_bias": False},
)
QWEN3_MOE = Architecture(
    name="Qwen3-MoE",
    norms=_PRE_NORMS | _HEAD_NORMS,
    has_experts=True,
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
)
_LATER_MISTRAL = _COMMON | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "sliding_window": None,
}
MIXTRAL = replace(
    LLAMA,
    name="Mixtral",
    rope_base=1e6,
    has_experts=True,
    defaults=_LATER_MISTRAL
    | {"max_position_embeddings": 131072, "num_local_experts": 8, "num_experts_per_tok": 2},
)
MISTRAL3 = replace(
    LLAMA,
    name="Mistral 3",
    defaults=_LATER_MISTRAL
    | {
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
)
SMOLLM3 = replace(
    LLAMA,
    name="SmolLM3",
    rope_base=2e6,
    nope_every=4,
    defaults=dict(LLAMA.defaults)
    | {
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "tie_word_embeddings": True,
    },
)
PHI3 = Architecture(
    name="Phi-3",
    norms=_PRE_NORMS,
    fused=(
        ("self_attn.qkv_proj", "attn_qkv", ("q", "k", "v")),
        ("mlp.gate_up_proj", "ffn_up", ("gate", "up")),
    ),
    has_partial_rope=True,
    defaults=_COMMON
    | {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "sliding_window": None,
    },
)
GPT_OSS = Architecture(
    name="gpt-oss",
    norms=_PRE_NORMS | {"ffn_norm": ("post_attention_layernorm", "post_attention_norm")},
    activation="clamped_swiglu",
    rope_base=150000.0,
    global_every=2,
    has_experts=True,
    has_sinks=True,
    defaults={
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
)
GEMMA3 = Architecture(
    name="Gemma 3",
    norms=_PRE_AND_POST_NORMS | _HEAD_NORMS,
    activation="gelu_tanh",
    scales_embedding=True,
    norm_offset=1.0,
    rope_base=1e6,
    local_rope_base=10000.0,
    global_every=6,
    defaults={  # a multimodal checkpoint's text_config omits keys that have these values
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "layer_types": None,
        "tie_word_embeddings": True,
    },
)
BITNET = Architecture(
    name="BitNet b1.58",
    norms=_PRE_NORMS | _SUB_NORMS,
    activation="relu2",
    rope_base=500000.0,
    defaults={
        "hidden_size": 2560,
        "intermediate_size": 6912,
        "num_hidden_layers": 30,
        "num_attention_heads": 20,
        "num_key_value_heads": 5,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "hidden_act": "relu2",
        "attention_bias": False,
    },
)

BY_MODEL_TYPE = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "bitnet": BITNET,
    "qwen3_moe": QWEN3_MOE,
    "mixtral": MIXTRAL,
    "mistral3": MISTRAL,  # unless its text_config names another
    "ministral3": MISTRAL3,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
    "gpt_oss": GPT_OSS,
}
# "bitnet" is left out: llama.cpp writes that name both for models with SiLU and for models with
# squared ReLU, and the file does not say which it is.
BY_GGUF_NAME = {
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma3": GEMMA3,
    "bitnet-b1.58": BITNET,
    "bitnet-25": BITNET,
    "qwen3moe": QWEN3_MOE,
    "mistral3": MISTRAL3,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
    "gpt-oss": GPT_OSS,
}


def find_architecture(
    settings: MetadataReader, key: str, known: Mapping[str, Architecture]
) -> Architecture:
    settings.get(key, REQUIRED)
    try:
        return settings.choice(key, known)
    except ValueError as error:
        raise ValueError(
            f"{error}. To run another model on fastq4's kernels, load it as a transformers "
            "model, with fastq4.torch.from_pretrained(source, format='q4_0')"
        ) from None
