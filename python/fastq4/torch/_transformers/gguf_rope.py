"""Writes a GGUF file's RoPE settings into a config's `rope_parameters`."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..._files.errors import quoted

_FREQS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FREQS, _SHORT, _LONG)  # each holds a divisor for each frequency
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def set_rope(config: Any, settings: Mapping[str, Any]) -> None:
    """Applies the keys. `add_rope_factors` then applies the tensors."""
    if not (rope := _full_attention(config)):
        return
    if rope.get("rope_type") == "yarn":  # a default of the class, but the file decides
        base = rope["rope_theta"]
        rope.clear()
        rope.update(rope_type="default", rope_theta=base)
    sliding = config.rope_parameters.get("sliding_attention", {})
    for parameters, key in ((rope, "rope.freq_base"), (sliding, "rope.freq_base_swa")):
        if key in settings:
            parameters["rope_theta"] = float(settings[key])
    if "partial_rotary_factor" in config.rope_parameters and "rope.dimension_count" in settings:
        rope["partial_rotary_factor"] = settings["rope.dimension_count"] / _head_dim(config)

    length = _original_length(config, settings)
    if hasattr(config, "original_max_position_embeddings"):
        config.original_max_position_embeddings = length
    if config.model_type == "ministral3":
        rope["llama_4_scaling_beta"] = settings.get("attention.temperature_scale", 0.0)
        rope["original_max_position_embeddings"] = length

    kind = settings.get("rope.scaling.type", "linear")
    factor = float(settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 0)))
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"from_pretrained: RoPE scaling of type {quoted(kind)} is not supported")
    if kind in ("linear", "yarn") and factor not in (0, 1):
        rope.update(rope_type=kind, factor=factor)
        if kind == "yarn":
            rope.update(_yarn(config, settings, factor), original_max_position_embeddings=length)


def _yarn(config: Any, settings: Mapping[str, Any], factor: float) -> dict[str, Any]:
    def get(key: str, default: Any) -> Any:
        return settings.get(f"rope.scaling.{key}", default)

    growth = 0.1 * math.log(max(factor, 1))
    amplitude = (1 + growth) / (1 + growth * get("yarn_log_multiplier", 0))
    return {
        "attention_factor": amplitude * get("attn_factor", 1.0),
        "beta_fast": float(get("yarn_beta_fast", 0) or 32),
        "beta_slow": float(get("yarn_beta_slow", 0) or 1),
        # The first files of gpt-oss lack this key, but the model was trained without truncation.
        "truncate": bool(get("yarn_truncate", config.model_type != "gpt_oss")),
    }


def add_rope_factors(config: Any, settings: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """A config can hold any divisors as LongRoPE's. One with its own scaling is left as it is."""
    rope = _full_attention(config)
    amplitude = float(settings.get("rope.scaling.attn_factor", 1))
    stored = {name: np.asarray(tensors[name], float) for name in ROPE_TENSORS if name in tensors}
    if rope.get("rope_type") not in ("default", "linear") or not (stored or amplitude != 1):
        return
    pairs = int(_head_dim(config) * rope.get("partial_rotary_factor", 1)) // 2
    for name, values in stored.items():
        if values.shape != (pairs,) or not (np.isfinite(values) & (values > 0)).all():
            raise ValueError(f"from_pretrained: {name!r} must hold {pairs} positive numbers")
    if (_SHORT in stored) != (_LONG in stored):
        raise ValueError(f"from_pretrained: the file needs both {_SHORT!r} and {_LONG!r}")
    linear = rope["factor"] if rope["rope_type"] == "linear" else 1
    both = stored.get(_FREQS, np.ones(pairs))
    short, long = (linear * stored.get(name, both) for name in (_SHORT, _LONG))

    # Llama 3's own form is better, since LongRoPE's test of the length breaks a compiled graph.
    llama3 = _LLAMA3 | {"factor": round(float(short.max()), 3)}
    if amplitude == 1 and _LONG not in stored and _gives(config, llama3, short):
        rope.update(llama3)
        return
    length = _original_length(config, settings)
    rope.update(
        rope_type="longrope",
        short_factor=short.tolist(),
        long_factor=long.tolist(),
        factor=config.max_position_embeddings / length,
        attention_factor=amplitude,
        original_max_position_embeddings=length,
    )


def _gives(config: Any, scaling: dict[str, Any], divisors: Any) -> bool:
    if "full_attention" in config.rope_parameters:
        return False
    trial = copy.deepcopy(config)
    trial.rope_parameters |= scaling
    frequencies, _ = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](trial)
    plain = trial.rope_parameters["rope_theta"] ** -(np.arange(len(divisors)) / len(divisors))
    return np.allclose(frequencies.numpy() * divisors, plain, rtol=1e-5, atol=0)


def _full_attention(config: Any) -> dict[str, Any]:
    """The parameters of the layers without a sliding window. Empty for a model without RoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get("full_attention", parameters)


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _original_length(config: Any, settings: Mapping[str, Any]) -> int:
    return settings.get("rope.scaling.original_context_length") or config.max_position_embeddings
