"""Reads the RoPE settings of a GGUF file, from its keys and from its tensors of factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._core.arrays import Array
from .._metadata import MetadataReader
from .architectures import GPT_OSS, MISTRAL3, Architecture
from .rope import RopeConfig, linear_factors, yarn_amplitude, yarn_factors

_FREQS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FREQS, _SHORT, _LONG)
_TYPES = {name: name for name in ("none", "linear", "yarn", "longrope")}


def read_rope(
    settings: MetadataReader,
    architecture: Architecture,
    tensors: Mapping[str, Any],
    head_dim: int,
    context: int,
) -> RopeConfig:
    """The RoPE of the layers that have no sliding window."""
    if not architecture.has_partial_rope:
        settings.only("rope.dimension_count", head_dim)
    dim = settings.integer("rope.dimension_count", head_dim, most=head_dim)
    base = settings.number("rope.freq_base", architecture.rope_base, least=1)
    kind = settings.choice("rope.scaling.type", _TYPES, "linear")
    has_new_key = settings.get("rope.scaling.factor") is not None
    factor = settings.optional_number("rope.scaling.factor" if has_new_key else "rope.scale_linear")
    original = settings.integer("rope.scaling.original_context_length", 0, least=0) or context

    factors, amplitude = None, read_amplitude(settings)
    if factor and kind == "linear":
        factors = linear_factors(dim, factor)
    elif factor and kind == "yarn":
        low = settings.optional_number("rope.scaling.yarn_beta_slow") or 1
        high = settings.optional_number("rope.scaling.yarn_beta_fast") or 32
        # The first files of gpt-oss lack this key, but the model was trained without truncation.
        truncates = settings.flag("rope.scaling.yarn_truncate", architecture is not GPT_OSS)
        factors = yarn_factors(dim, base, factor, original, low, high, truncates)
        multiplier = settings.optional_number("rope.scaling.yarn_log_multiplier") or 0
        amplitude *= yarn_amplitude(factor) / yarn_amplitude(factor, multiplier)

    def times_stored(name: str) -> Array:
        stored: Any = tensors.get(name)
        is_array = isinstance(stored, np.ndarray) and stored.shape == (dim // 2,)
        if not (is_array and (np.isfinite(stored) & (stored > 0)).all()):
            raise ValueError(f"{settings.source}: {name!r} must hold {dim // 2} positive numbers")
        return np.array(stored, np.float32) * (1 if factors is None else factors)

    rope = RopeConfig(base, factors, amplitude, dim, original)
    if kind == "longrope" or _SHORT in tensors or _LONG in tensors:
        rope = rope._replace(factors=times_stored(_SHORT), long_factors=times_stored(_LONG))
    elif _FREQS in tensors:
        rope = rope._replace(factors=times_stored(_FREQS))
    if architecture is MISTRAL3:
        scale = settings.optional_number("attention.temperature_scale")
        rope = rope._replace(temperature_scale=scale or 0.0)
    return rope


def read_amplitude(settings: MetadataReader) -> float:
    return settings.number("rope.scaling.attn_factor", 1.0)
