"""Joins the tensors in which other libraries store a quantized layer into one QTensor.

Each library's file has a function that finds its layers by their tensors' names, and one that
checks a layer's parts and says how to convert them. No conversion changes a value.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint, Entry, StoredTensor, read_tensors
from . import bitsandbytes, compressed_tensors, gpt_oss, gptq, mlx, modelopt
from .layer import Found, Layer, Names, Parts
from .settings import Settings, read_settings

_FINDERS: dict[str, list[Callable[[Names, Settings], Iterable[Found]]]] = {
    "auto-round": [gptq.find_layers, compressed_tensors.find_layers],
    "compressed-tensors": [compressed_tensors.find_layers],
    "modelopt": [modelopt.find_layers],
    "mxfp4": [gpt_oss.find_layers],
}
# A folder's settings are read, and can be an error, only if some tensor's name ends like this.
_TELLTALES = (".qweight", ".B", ".weight_packed", ".weight_scale", "_blocks")


def join_layers(
    path: Path, folder: Path, tensors: dict[str, StoredTensor], metadata: dict[str, Any]
) -> Checkpoint:
    """Reads the tensors, and adds a `LAYER.weight` for each quantized layer."""
    found = _find_layers(tensors, folder)
    raw = read_tensors(tensors)
    entries: dict[str, Entry] = dict(raw)
    parts = set[str]()
    for name, method, prefix, suffixes, plan in found:
        own = {suffix: raw[prefix + suffix] for suffix in suffixes if prefix + suffix in raw}
        for suffix, part in own.items():
            parts.add(prefix + suffix)
            if part.format.startswith("f8"):  # which NumPy lacks
                entries[prefix + suffix] = part._replace(format="u8")
        if method == "mlx" and "biases" in own:  # these two are the QTensor's attributes
            del entries[f"{prefix}scales"], entries[f"{prefix}biases"]
        entries[name] = Layer(method, Parts(own), plan)
    return Checkpoint(path, entries, metadata, parts - {layer.name for layer in found})


def _find_layers(tensors: Names, folder: Path) -> list[Found]:
    # An MLX folder may keep the `quantization_config` of its source, which no longer applies.
    if found := list(mlx.find_layers(tensors, folder / "config.json")):
        return found
    found += bitsandbytes.find_layers(tensors)
    if any(name.endswith(_TELLTALES) for name in tensors) and (settings := read_settings(folder)):
        # Other methods than GPTQ and AWQ have a `qweight` too. Its error then names the method.
        for find in _FINDERS.get(settings.method, [gptq.find_layers]):
            found += find(tensors, settings)
    return found
