"""ModelOpt's NVFP4. For N outputs and K inputs:

weight           uint8 (N, K / 2)
weight_scale     E4M3 (N, K / 16)
weight_scale_2   float32, one for the layer
pre_quant_scale  float (K,), which multiplies the input; optional
"""

import functools
from collections.abc import Iterator

from . import small_floats
from .layer import Found, Names, Parts, Plan, prefixes
from .settings import Settings

# The last serves only to round activations, which fastq4 does in its own way.
_PARTS = ("weight", "weight_scale", "weight_scale_2", "pre_quant_scale", "input_scale")


def find_layers(tensors: Names, settings: Settings) -> Iterator[Found]:
    for prefix in prefixes(tensors, "weight_scale"):
        plan = functools.partial(_plan, settings)
        yield Found(f"{prefix}weight", settings.method, prefix, _PARTS, plan)


def _plan(settings: Settings, parts: Parts) -> Plan:
    settings.check()
    codes, scales = parts.matrix("weight", ["u8"]), parts.matrix("weight_scale", ["f8_e4m3"])
    inputs = None
    if "pre_quant_scale" in parts:
        inputs = parts.floats("pre_quant_scale", 2 * codes.shape[1])
    scale = parts.floats("weight_scale_2", 1, len(codes))
    return small_floats.plan("nvfp4", codes, scales, input_scales=inputs, scale=scale)
