"""Joins each quantized MLX layer's `weight`, `scales` and `biases` into one affine tensor."""

from pathlib import Path
from typing import Any, NamedTuple

from .._core.arrays import Shape
from .._core.formats import GROUP_SIZES
from .._tensor.qtensor import QTensor
from .checkpoint import Entry, RawTensor, StoredTensor, read_tensors
from .errors import file_error, quoted
from .json_files import is_count, read_json_file

_DEFAULTS = {"mode": "affine", "bits": 4, "group_size": 64}


class _MlxLayer(NamedTuple):
    """The `Entry` for one quantized layer, which MLX stores as up to three tensors."""

    codes: RawTensor
    scales: RawTensor
    biases: RawTensor | None
    settings: dict[str, Any] | None  # None if config.json says that it is not quantized

    @property
    def path(self) -> Path:
        return self.codes.path

    @property
    def format(self) -> str:
        if self.settings is None:
            return self.codes.format
        mode, bits = self.settings["mode"], self.settings["bits"]
        return f"affine{bits}" if mode == "affine" else f"mlx {mode}"

    @property
    def shape(self) -> Shape:
        if self.settings is None:
            return self.codes.shape
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 32 // self.settings["bits"])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes or 0 for part in (self.codes, self.scales, self.biases) if part)

    def view(self) -> QTensor:
        if self.settings is None:
            raise ValueError("it has scales, but config.json says that it is not quantized")
        mode, bits, group_size = (self.settings[key] for key in _DEFAULTS)
        if mode != "affine" or bits not in (4, 8) or group_size not in GROUP_SIZES:
            raise ValueError(
                f"it has mode {quoted(mode)} with {bits} bits in groups of {group_size}, and "
                "fastq4 reads mode 'affine' with 4 or 8 bits in groups of 32, 64 or 128"
            )
        if self.biases is None:
            raise ValueError("it has scales, but no biases")
        for part in (self.scales, self.biases):
            if part.format not in ("f32", "f16", "bf16"):
                raise ValueError(f"its scales and biases must be floats, not {part.format}")
        arrays = (self.codes.array(), self.scales.array(), self.biases.array())
        return QTensor.from_affine(*arrays, group_size=group_size, bits=bits)


def read_entries(tensors: dict[str, StoredTensor], folder: Path) -> dict[str, Entry]:
    """Reads the tensors, and joins each quantized layer's parts into one, named `LAYER.weight`."""
    layers = _quantized_layers(tensors, folder / "config.json")
    raw = read_tensors(tensors)
    entries: dict[str, Entry] = dict(raw)
    for layer, settings in layers.items():
        codes, scales = raw[f"{layer}.weight"], raw[f"{layer}.scales"]
        entries[f"{layer}.weight"] = _MlxLayer(codes, scales, raw.get(f"{layer}.biases"), settings)
        del entries[f"{layer}.scales"]
        entries.pop(f"{layer}.biases", None)
    return entries


def _quantized_layers(
    tensors: dict[str, StoredTensor], config: Path
) -> dict[str, dict[str, Any] | None]:
    """Returns the settings of each layer that has uint32 codes and scales.

    The bits and group size come from config.json. Shapes alone are ambiguous: 4 bits in groups of
    64 give the same shapes as 8 bits in groups of 32.
    """
    layers = [
        layer
        for name, codes in tensors.items()
        if codes.format == "u32" and codes.shape and name.endswith(".weight")
        if f"{(layer := name.removesuffix('.weight'))}.scales" in tensors
    ]
    quantization = (
        read_json_file(config).get("quantization") if layers and config.exists() else None
    )
    if quantization is None:
        return {}
    if not isinstance(quantization, dict):
        raise file_error(
            config, f'"quantization" must be a JSON object, not {quoted(quantization)}'
        )
    return {layer: _settings(config, quantization, layer) for layer in layers}


def _settings(config: Path, quantization: dict[str, Any], layer: str) -> dict[str, Any] | None:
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
    settings = _DEFAULTS | {key: given[key] for key in _DEFAULTS if given.get(key) is not None}
    for key, value in settings.items():
        if not (isinstance(value, str) if key == "mode" else is_count(value) and value):
            expected = "a string" if key == "mode" else "a positive integer"
            raise file_error(
                config, f'"{key}" for {quoted(layer)} must be {expected}, not {quoted(value)}'
            )
    return settings
