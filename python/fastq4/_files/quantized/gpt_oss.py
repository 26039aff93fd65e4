"""gpt-oss's MXFP4 experts. For E experts, N outputs and K inputs:

NAME_blocks  uint8 (E, N, K / 32, 16)
NAME_scales  uint8 (E, N, K / 32)
"""

import functools
from collections.abc import Iterator

from . import small_floats
from .layer import Found, Names, Parts, Plan
from .settings import Settings


def find_layers(tensors: Names, settings: Settings) -> Iterator[Found]:
    for layer in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        plan = functools.partial(_plan, settings)
        yield Found(f"{layer}.weight", settings.method, f"{layer}_", ("blocks", "scales"), plan)


def _plan(settings: Settings, parts: Parts) -> Plan:
    settings.check()
    scales = parts.array("scales", ("u8", "f8_e8m0"))
    if scales.ndim < 2:
        raise ValueError(f"its scales have shape {scales.shape}, but must be (..., rows, groups)")
    blocks = parts.array("blocks", ["u8"], (*scales.shape, 16))
    return small_floats.plan(
        "mxfp4", blocks.reshape(*scales.shape[:-1], 16 * scales.shape[-1]), scales
    )
