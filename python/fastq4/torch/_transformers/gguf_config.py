"""Makes a transformers config from a GGUF file's metadata.

transformers' own mapping does most of it. It ignores several keys that change the logits, and
would leave one model's defaults in their place, so those are added here.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ..._files.checkpoint import Checkpoint
from ..._files.errors import quoted
from ..._files.writer import save
from .gguf_rope import set_rope

_EMBEDDING = "token_embd.weight"
# Architectures that transformers does not read from GGUF. They have Llama's keys and order of rows.
LIKE_LLAMA = {"smollm3": "smollm3", "mistral3": "ministral3"}
# The setting that each key gives, if the config has such a setting. The first key wins.
_SETTINGS = {
    "attention.key_length_swa": "head_dim",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_BIASES = {"blk.0.attn_q.bias": "attention_bias", "blk.0.ffn_up.bias": "mlp_bias"}


def read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys under the architecture's name, as Python values."""
    prefix = f"{checkpoint.metadata['general.architecture']}."
    return {
        key.removeprefix(prefix): v.tolist() if isinstance(v, np.ndarray | np.generic) else v
        for key, v in checkpoint.metadata.items()
        if key.startswith(prefix)
    }


def read_config(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the config, and the options that are not settings of it."""
    architecture = checkpoint.metadata.get("general.architecture")
    if not isinstance(architecture, str) or _EMBEDDING not in checkpoint:
        raise ValueError(f"from_pretrained: {checkpoint._path} does not hold a language model")
    settings, found = read_settings(checkpoint), _map_header(checkpoint, architecture)
    if architecture == "llama" and settings.get("expert_count"):
        found["model_type"] = "mixtral"
    found["model_type"] = LIKE_LLAMA.get(architecture, found["model_type"])
    kind = transformers.CONFIG_MAPPING[found["model_type"]]

    found["vocab_size"] = checkpoint._entries[_EMBEDDING].shape[0]
    if (getattr(kind, "pad_token_id", None) or 0) >= found["vocab_size"]:
        found.setdefault("pad_token_id", None)
    for key, name in _SETTINGS.items():
        if hasattr(kind, name) and (value := settings.get(key)):
            found.setdefault(name, [*map(int, value)] if isinstance(value, list) else value)
    for tensor, name in _BIASES.items():
        if hasattr(kind, name) and tensor in checkpoint:
            found[name] = True
    if found.pop("is_gated_act", None):  # transformers would gate every T5, and with ReLU
        is_gated = "enc.blk.0.ffn_gate.weight" in checkpoint
        found["feed_forward_proj"] = "gated-gelu" if is_gated else "relu"
    found |= _attention_settings(kind, architecture, settings)

    config, unused = kind.from_dict(found, return_unused_kwargs=True, **options)
    if "rope_parameters" not in options:
        set_rope(config, settings)
    return config, unused


def _map_header(checkpoint: Checkpoint, architecture: str) -> dict[str, Any]:
    """Has transformers read a copy of the header, with every tensor's name and no vocabulary.

    It takes seconds and hundreds of megabytes to parse a vocabulary, and reads only one shard.
    """
    label = "llama" if architecture in LIKE_LLAMA else architecture
    header = {"general.architecture": label, "tokenizer.ggml.tokens": ["", ""]}
    for key, value in checkpoint.metadata.items():
        if key.startswith(f"{architecture}.") and ".rope.scaling." not in key:
            header[label + key.removeprefix(architecture)] = value
        elif key.endswith("_token_id") or (key == "general.name" and label.startswith("t5")):
            header[key] = value  # only the name tells UMT5 from T5
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "header.gguf"), dict.fromkeys(checkpoint, np.zeros(1, "f4")), header)
        found, _ = transformers.PreTrainedConfig.get_config_dict(folder, gguf_file="header.gguf")
    return found


def _attention_settings(kind: Any, architecture: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Which layers have a sliding window, and the scale of the scores."""
    found: dict[str, Any] = {}
    layers, slides = (
        settings.get("block_count", 0),
        settings.get("attention.sliding_window_pattern"),
    )
    if isinstance(slides, int):  # every n-th layer has no window, or none if it is 0
        slides = [not slides or (index + 1) % slides != 0 for index in range(layers)]
    if slides and settings.get("attention.sliding_window") and hasattr(kind, "layer_types"):
        found["layer_types"] = [f"{'sliding' if each else 'full'}_attention" for each in slides]

    scale, heads = settings.get("attention.scale"), settings.get("attention.head_count")
    if not (isinstance(heads, int) and heads):
        return found
    per_head = settings.get("embedding_length", 0) // heads
    head_dim = settings.get("attention.key_length", per_head)
    if hasattr(kind, "query_pre_attn_scalar"):  # Gemma's files omit it, and llama.cpp infers it
        is_27b = (architecture, layers) in (("gemma2", 46), ("gemma3", 62))
        usual = per_head if is_27b else head_dim
        head_dim = found["query_pre_attn_scalar"] = max(round(scale**-2), 1) if scale else usual
    if scale and not np.isclose(scale**2 * head_dim, 1):
        raise ValueError(
            f"from_pretrained: 'attention.scale' is {quoted(scale)}, which {kind.__name__} cannot "
            "hold"
        )
    return found
