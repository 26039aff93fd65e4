"""Writes a folder's settings as GGUF metadata, and checks that they read back the same."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.arrays import Floats
from .._config import gguf
from .._config.architectures import BY_GGUF_NAME, GEMMA3, GPT_OSS, MISTRAL, MISTRAL3, MIXTRAL, PHI3
from .._config.config import Config
from .._config.transformers_rope import FULL
from .._metadata import read_json

_GEMMA3_PERIOD = 6
# The keys under `rope.scaling.`, by their names in a folder's YaRN settings.
_YARN_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "mscale_all_dim": "yarn_log_multiplier",
}


def gguf_settings(
    folder: Path, config: Config, vocab: int
) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Returns the metadata, and the tensors of RoPE factors."""
    architecture = config.architecture
    names = (name for name, each in BY_GGUF_NAME.items() if each is architecture)
    name = "llama" if architecture in (MISTRAL, MIXTRAL) else next(names)
    settings: dict[str, Any] = {
        "block_count": len(config.layers),
        "context_length": config.trained_context,
        "embedding_length": config.hidden,
        "feed_forward_length": config.intermediate,
        "vocab_size": vocab,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.eps),
    }
    tensors = _add_rope(settings, folder, config)
    _add_windows(settings, config)
    if mixture := config.mixture:
        settings |= {"expert_count": mixture.experts, "expert_used_count": mixture.top_k}
        if architecture is not MIXTRAL:
            settings["expert_feed_forward_length"] = mixture.intermediate
    if config.logit_cap is not None:
        settings["final_logit_softcapping"] = float(config.logit_cap)
    metadata = {"general.architecture": name, "general.type": "model"}
    metadata |= {f"{name}.{key}": value for key, value in settings.items()}

    stored = gguf.read_config(folder, tensors, metadata)
    if lost := next(_differences(config, stored), None):
        raise ValueError(f"{folder}: a GGUF file that llama.cpp runs cannot have its {lost}")
    return metadata, tensors


def _add_windows(settings: dict[str, Any], config: Config) -> None:
    sliding = [layer for layer in config.layers if layer.window]
    if not sliding:
        return
    window, slides = sliding[0].window, [bool(layer.window) for layer in config.layers]
    if config.architecture not in (GEMMA3, GPT_OSS, PHI3):  # llama.cpp has none for the others
        settings["context_length"] = min(config.trained_context, window or 0)
        return
    settings["attention.sliding_window"] = window
    if config.architecture is GEMMA3:
        settings["rope.freq_base_swa"] = float(sliding[0].rope.base)
        if slides != [(index + 1) % _GEMMA3_PERIOD != 0 for index in range(len(slides))]:
            settings["attention.sliding_window_pattern"] = slides


def _add_rope(settings: dict[str, Any], folder: Path, config: Config) -> dict[str, Floats]:
    layers = sorted(config.layers, key=lambda layer: (layer.rope.dim == 0, bool(layer.window)))
    rope, given = layers[0].rope, _rope_section(folder)
    settings["rope.freq_base"] = float(rope.base)
    settings["rope.dimension_count"] = rope.dim or config.head_dim
    kind = given.get("rope_type") or given.get("type")
    original = "rope.scaling.original_context_length"
    if config.architecture is MISTRAL3:
        settings["attention.temperature_scale"] = float(rope.temperature_scale)
        settings[original] = rope.original_context
    if rope.factors is None:
        return {}
    if rope.long_factors is not None:
        settings[original] = rope.original_context
        settings["rope.scaling.attn_factor"] = float(rope.amplitude)
        factors = {"long": rope.long_factors, "short": rope.factors}
        return {f"rope_factors_{k}.weight": each.astype(np.float32) for k, each in factors.items()}
    if kind not in ("linear", "yarn"):
        if config.architecture.gguf_rope_style != "interleaved" or config.architecture.nope_every:
            return {}  # llama.cpp reads this tensor only for Llama and Mistral
        return {"rope_freqs.weight": rope.factors.astype(np.float32)}

    length = given.get("original_max_position_embeddings") or config.trained_context
    settings["rope.scaling.type"] = kind
    settings["rope.scaling.factor"] = float(given.get("factor") or config.trained_context / length)
    if kind == "yarn":
        settings[original] = int(length)
        for old, new in _YARN_KEYS.items():
            if given.get(old):
                settings[f"rope.scaling.{new}"] = float(given[old])
    return {}


def _rope_section(folder: Path) -> dict[str, Any]:
    """`Config` keeps only the factors, but GGUF wants the parameters that they came from."""
    values = read_json(folder / "config.json")
    values = values.get("text_config") or values
    section = values.get("rope_scaling") or values.get("rope_parameters") or {}
    return section.get(FULL, section)


def _differences(config: Config, stored: Config) -> Iterator[str]:
    def differ(a: Any, b: Any, default: float) -> bool:
        return not np.allclose(default if a is None else a, default if b is None else b, 1e-5, 0)

    if config.activation != stored.activation:
        yield f"activation, {config.activation}"
    if differ(config.attn_scale, stored.attn_scale, config.head_dim**-0.5):
        yield "attention scale"
    if differ(config.logit_cap, stored.logit_cap, 0):
        yield "cap on the logits"
    if config.rope_style == "interleaved" and stored.rope_style == "half":
        yield "style of RoPE"
    if config.mixture and not config.mixture.normalize:
        yield "unnormalized weights of experts"
    if config.mixture and len(config.mixture.layers) < len(config.layers):
        yield "layers without experts"
    limit = stored.trained_context
    for ours, theirs in zip(config.layers, stored.layers, strict=True):
        if min(ours.window or limit, limit) != min(theirs.window or limit, limit):
            yield "sliding windows"
        a, b = ours.rope, theirs.rope
        pairs = [(a.base, b.base), (a.factors, b.factors), (a.amplitude, b.amplitude)]
        if (a.dim == 0) != (b.dim == 0) or any(differ(x, y, 1) for x, y in pairs):
            yield "RoPE settings"
