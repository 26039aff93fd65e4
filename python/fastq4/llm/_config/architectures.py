"""The supported architectures, each described by how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
}
