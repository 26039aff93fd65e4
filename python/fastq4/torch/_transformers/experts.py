"""Joins experts' gate and up projections, where transformers has no conversion that does it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..._files.errors import quoted

# The first files of Mixtral have a tensor for each expert, and later ones a stack.
IN_GGUF = re.compile(
    r"blk\.(?P<layer>\d+)\.ffn_(?P<part>gate|up|down)(_exps|\.(?P<expert>\d+))\.(?P<kind>weight|bias)"
)
GPT_OSS_IN_MLX = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.mlp\.experts\.(?P<part>gate|up|down)_proj\.(?P<kind>weight|bias)"
)


def join_experts(
    matches: Iterable[re.Match[str]], read: Callable[[str], Tensor], is_interleaved: bool
) -> dict[str, Tensor]:
    """Returns `(experts, outputs, ...)` tensors, by the names of transformers' parameters."""
    parts: dict[tuple[str, str, str], list[re.Match[str]]] = defaultdict(list)
    for match in sorted(matches, key=lambda each: int(each.groupdict().get("expert") or 0)):
        parts[match["layer"], match["kind"], match["part"]].append(match)

    def stacked(layer: str, kind: str, part: str) -> Tensor:
        if not (found := parts.get((layer, kind, part))):
            raise ValueError(f"from_pretrained: layer {layer}'s experts have no {part} {kind}")
        tensors = [read(match.string) for match in found]
        _check_shapes(found[0].string, tensors)
        return torch.stack(tensors) if found[0].groupdict().get("expert") else tensors[0]

    joined: dict[str, Tensor] = {}
    for layer, kind in dict.fromkeys(key[:2] for key in parts):
        halves = [stacked(layer, kind, part) for part in ("gate", "up")]
        _check_shapes(parts[layer, kind, "up"][0].string, halves)
        gate_up = torch.stack(halves, 2 if is_interleaved else 1).flatten(1, 2)
        name = f"model.layers.{layer}.mlp.experts.{{}}_proj" + "_bias" * (kind == "bias")
        joined |= {
            name.format("gate_up"): gate_up,
            name.format("down"): stacked(layer, kind, "down"),
        }
    return joined


def _check_shapes(name: str, tensors: list[Tensor]) -> None:
    if len({each.shape for each in tensors}) > 1 or tensors[0].ndim < 2:
        raise ValueError(f"from_pretrained: {quoted(name)} does not fit its layer's other experts")
