"""MLX. For N outputs, K inputs and G groups, with a leading axis for a stack of experts:

weight        uint32 (N, K * bits / 32)
scales        (N, G): floats in the mode `affine`, else uint8
biases        float (N, G), in the mode `affine`
global_scale  float32, each matrix's largest magnitude, in the mode `nvfp4`; optional
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.formats import AFFINE_BITS, GROUP_SIZES
from ..._tensor.qtensor import QTensor
from ..errors import file_error, quoted
from ..json_files import is_count, read_json_file
from . import small_floats
from .layer import FLOATS, Found, Names, Parts, Plan, prefixes

_PARTS = ("weight", "scales", "biases", "global_scale")
_LARGEST_NVFP4 = 448 * 6  # the largest scale times the largest level


def find_layers(tensors: Names, config: Path) -> Iterator[Found]:
    """Finds the layers that have uint32 codes and scales.

    The bits and group size come from config.json. Shapes alone are ambiguous: 4 bits in groups of
    64 give the same shapes as 8 bits in groups of 32.
    """
    layers = [
        prefix
        for prefix in prefixes(tensors, "scales")
        if (codes := tensors.get(f"{prefix}weight")) and codes.format == "u32" and codes.shape
    ]
    quantization = (
        read_json_file(config).get("quantization") if layers and config.exists() else None
    )
    if quantization is None:
        return
    if not isinstance(quantization, dict):
        raise file_error(
            config, f'"quantization" must be a JSON object, not {quoted(quantization)}'
        )
    for prefix in layers:
        plan = functools.partial(_plan, _settings(config, quantization, prefix[:-1]))
        yield Found(f"{prefix}weight", "mlx", prefix, _PARTS, plan)


def _plan(settings: tuple[str, int, int] | None, parts: Parts) -> Plan:
    if settings is None:
        raise ValueError("it has scales, but config.json says that it is not quantized")
    mode, bits, group_size = settings
    codes = parts.array("weight", ["u32"])
    if small_floats.BITS_AND_GROUP.get(mode) == (bits, group_size):
        scale = None
        if "global_scale" in parts and mode == "nvfp4":
            largest = parts.floats("global_scale", math.prod(codes.shape[:-2]))
            scale = (largest / np.float32(_LARGEST_NVFP4)).reshape(codes.shape[:-2])
        scales = parts.array("scales", ["u8"])
        return small_floats.plan(mode, codes.view(np.uint8), scales, scale=scale)
    if mode != "affine" or bits not in AFFINE_BITS or group_size not in GROUP_SIZES:
        raise ValueError(
            f"it has mode {quoted(mode)} with {bits} bits in groups of {group_size}, "
            "which MLX does not write"
        )
    biases, scales = parts.array("biases", FLOATS), parts.array("scales", FLOATS)
    w = QTensor.from_affine(codes, scales, biases, group_size=group_size, bits=bits)
    return Plan(w.format, w.shape, lambda: w)


def _settings(
    config: Path, quantization: dict[str, Any], layer: str
) -> tuple[str, int, int] | None:
    """Returns a layer's mode, bits and group size, or None if it is not quantized.

    As in mlx-lm, a key that a per-layer override omits gets MLX's default, not the model's value.
    """
    override = quantization.get(layer, True)
    if override is False:
        return None
    given = quantization if override is True else override
    if not isinstance(given, dict):
        raise file_error(
            config,
            f"the quantization of {quoted(layer)} must be true, false or a JSON object, "
            f"not {quoted(given)}",
        )
    bits, group_size = small_floats.BITS_AND_GROUP.get(str(given.get("mode")), (4, 64))
    settings: dict[str, Any] = {"mode": "affine", "bits": bits, "group_size": group_size}
    settings |= {key: given[key] for key in settings if given.get(key) is not None}
    for key, value in settings.items():
        if not (isinstance(value, str) if key == "mode" else is_count(value) and value):
            expected = "a string" if key == "mode" else "a positive integer"
            raise file_error(
                config, f'"{key}" for {quoted(layer)} must be {expected}, not {quoted(value)}'
            )
    return settings["mode"], settings["bits"], settings["group_size"]
