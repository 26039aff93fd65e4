"""Reads the RoPE settings in config.json, in the spellings of transformers 4 and 5."""

import numpy as np

from ..._core.arrays import Array
from ..._core.checks import FLOAT32_MAX
from .._metadata import REQUIRED, MetadataReader
from .architectures import MISTRAL3, PHI3, Architecture
from .rope import (
    RopeConfig,
    linear_factors,
    llama3_factors,
    longrope_amplitude,
    yarn_amplitude,
    yarn_factors,
)

FULL, SLIDING = "full_attention", "sliding_attention"
_TYPES = {name: name for name in ("default", "linear", "dynamic", "llama3", "yarn", "longrope")}
_PHI3_TYPES = _TYPES | {"su": "longrope", "yarn": "longrope"}  # its older names


def read_ropes(
    settings: MetadataReader, architecture: Architecture, head_dim: int, context: int
) -> tuple[RopeConfig, RopeConfig, bool]:
    """The RoPE of layers with full attention, that of the others, and whether one is dynamic."""
    ropes, kinds = [], []
    for rope, base in _rope_sections(settings, architecture):
        key = "type" if rope.get("rope_type") is None else "rope_type"
        kinds.append(rope.choice(key, _PHI3_TYPES if architecture is PHI3 else _TYPES, "default"))
        dim = _rotated_dim(settings, rope, architecture, kinds[-1], head_dim)
        config = _read_rope(settings, rope, kinds[-1], base, dim, context)._replace(dim=dim)
        if architecture is MISTRAL3:
            config = config._replace(
                temperature_scale=rope.number("llama_4_scaling_beta", least=0),
                original_context=_original_context(settings, rope, context),
            )
        ropes.append(config)
    return ropes[0], ropes[1], "dynamic" in kinds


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
        for layer_type in (FULL, SLIDING):
            if rope.get(layer_type) is not None:
                raise rope.error(layer_type, f"is set, but {architecture.name} has only one RoPE")
        return [with_base(rope, "rope_theta", architecture.rope_base)] * 2

    full = parameters.section(FULL)
    if has_scaling:  # its keys replace those of rope_parameters
        full = settings.section("rope_scaling", defaults=parameters.get(FULL))
    return [
        with_base(full, "rope_theta", architecture.rope_base),
        with_base(
            parameters.section(SLIDING), "rope_local_base_freq", architecture.local_rope_base
        ),
    ]


def _rotated_dim(
    settings: MetadataReader,
    rope: MetadataReader,
    architecture: Architecture,
    kind: str,
    head_dim: int,
) -> int:
    key = "partial_rotary_factor"
    if architecture.has_partial_rope:
        where = settings if rope.get(key) is None else rope
        dim = int(head_dim * where.number(key, 1.0))
        if dim % 2 or not 0 < dim <= head_dim:
            raise where.refusal(key, f"a fraction that leaves an even part of a head of {head_dim}")
        return dim
    if kind != "default":  # only the scaled types read this
        for where in (settings, rope):
            where.only(key, 1)
    return head_dim


def _original_context(settings: MetadataReader, rope: MetadataReader, context: int) -> int:
    key = "original_max_position_embeddings"
    return settings.integer(key, rope.integer(key, context))


def _read_factors(rope: MetadataReader, key: str, dim: int) -> Array:
    factors = rope.get(key, REQUIRED)
    if not (
        isinstance(factors, list)
        and len(factors) == dim // 2
        and all(type(each) in (int, float) and 1e-30 <= each <= FLOAT32_MAX for each in factors)
    ):
        raise rope.refusal(key, f"a list of {dim // 2} positive numbers")
    return np.array(factors, np.float64)


def _read_rope(
    settings: MetadataReader, rope: MetadataReader, kind: str, base: float, dim: int, context: int
) -> RopeConfig:
    if kind in ("default", "dynamic"):  # "dynamic" changes nothing within the trained length
        return RopeConfig(base)
    if kind == "linear":
        return RopeConfig(base, linear_factors(dim, rope.number("factor")))

    original = _original_context(settings, rope, context)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return RopeConfig(
            base, llama3_factors(dim, base, rope.number("factor"), original, low, high)
        )

    factor = rope.optional_number("factor") or context / original
    if kind == "longrope":
        short, long = (_read_factors(rope, f"{name}_factor", dim) for name in ("short", "long"))
        amplitude = rope.optional_number("attention_factor") or longrope_amplitude(factor, original)
        return RopeConfig(base, short, amplitude, original_context=original, long_factors=long)
    low, high = rope.optional_number("beta_slow") or 1, rope.optional_number("beta_fast") or 32
    factors = yarn_factors(dim, base, factor, original, low, high, rope.flag("truncate", True))
    mscale, mscale_all = rope.optional_number("mscale"), rope.optional_number("mscale_all_dim")
    if rope.get("attention_factor") is not None:
        return RopeConfig(base, factors, rope.number("attention_factor"))
    if mscale and mscale_all:
        return RopeConfig(
            base, factors, yarn_amplitude(factor, mscale) / yarn_amplitude(factor, mscale_all)
        )
    return RopeConfig(base, factors, yarn_amplitude(factor))
