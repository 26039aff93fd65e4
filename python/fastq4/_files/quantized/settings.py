"""Reads how a folder was quantized, and refuses the settings that fastq4 cannot apply.

Layers may override the bits and the group size, by regular expressions that a file could make
take forever. None is run: a layer's shapes tell which of the values that occur is its own.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import file_error, quoted
from ..json_files import read_json_file

# Where the tools put their settings besides config.json, and the method that each file implies.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
METHODS = ("auto-round", "awq", "bitsandbytes", "compressed-tensors", "gptq", "modelopt", "mxfp4")

_OTHER_NAMES = {
    "intel/auto-round": "auto-round",
    "bitsandbytes_4bit": "bitsandbytes",
    "modelopt_fp4": "modelopt",
}
_OLD_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_OVERRIDES = ("dynamic", "extra_config", "config_groups")
_TRANSFORM_KEY = re.compile(
    r"rotation|hadamard|quarot|spinquant|permut|transforms?(?![a-z])|^adapter$|^lora_rank$", re.I
)

# The layouts that fastq4 reads, for each key that can name one.
_GPTQ_FORMATS = ("gptq", "gptq_v2")
_AUTO_ROUND_FORMATS = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], "gptq"),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], "gptq_v2"),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], "awq"),
    "auto_round:llm_compressor": "compressed-tensors",
}
_AUTO_ROUND_FLOATS = re.compile(r"(mx|nv)_fp.*|float|fp|bf16|fp16")  # the last four: not quantized
_COMPRESSED_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("int-quantized", "naive-quantized", "mixed-precision", "dense"),
)
_MODELOPT_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "mixed_precision")


class Settings:
    """A folder may override them for each of 50,000 layers, so they are scanned only once."""

    def __init__(self, source: str, method: str, values: dict[str, Any]) -> None:
        self.source, self.method, self._values = source, method, values
        self._distinct = defaultdict[str, dict[str, Any]](dict)
        for scope in self._scopes():
            for key, value in scope.items():
                self._distinct[key][repr(value)] = value

    def check(self) -> None:
        """Raises a ValueError that names a setting that changes the numbers, if fastq4 lacks it."""
        if self._problem:
            raise ValueError(self._problem)

    def layout(self) -> str:
        """For GPTQ, AWQ and auto-round: "gptq", "gptq_v2", "awq" or "compressed-tensors"."""
        keys = ("checkpoint_format", "format", "version")
        if self.method == "awq":
            for key in keys:
                self._choice(key, ["gemm"])
            if self._values.get("backend") == "llm-awq":
                self._choice("backend", ["autoawq"])
            return "awq"
        if self.method == "auto-round":  # its first releases wrote `backend`
            old = "auto_round" in str(self._values.get("backend"))
            key = "backend" if old and "packing_format" not in self._values else "packing_format"
            return _AUTO_ROUND_FORMATS[self._choice(key, _AUTO_ROUND_FORMATS) or "auto"]
        if self._values.get("is_marlin_format"):
            raise self._refusal("is_marlin_format", True, "lacks Marlin's order")
        named = {name for key in keys[:2] if (name := self._choice(key, _GPTQ_FORMATS))}
        if len(named) > 1:
            raise ValueError("its 'checkpoint_format' and 'format' settings disagree")
        return named.pop() if named else "gptq"

    def every(self, key: str) -> list[Any]:
        """The distinct values that a key has, for the model and for the layers that override it."""
        return list(self._distinct.get(key, {}).values())

    def integers(self, key: str) -> list[int]:
        """The values from `every`, which must be integers or null."""
        values = [value for value in self.every(key) if value is not None]
        for value in values:
            if type(value) not in (int, float) or not (abs(value) < 2**31 and value == int(value)):
                raise ValueError(
                    f"{key!r} in {self.source} must be an integer, not {quoted(value)}"
                )
        return sorted(set(map(int, values)))

    @functools.cached_property
    def _problem(self) -> str | None:
        try:
            self._check_method()
            self._check_transforms()
        except ValueError as error:
            return str(error)
        return None

    def _check_method(self) -> None:
        if self.method == "fastq4":
            raise ValueError("transformers saved it, so load it with fastq4.torch.from_pretrained")
        self._check_choice("quant_method", self.method, METHODS)
        if self.method in ("gptq", "awq", "auto-round"):
            self._choice("pack_dtype", ["int32"])
            if self.layout() == "compressed-tensors":  # mx_int has the very tensors of mx_fp
                for name in filter(None, self.every("data_type")):
                    if not _AUTO_ROUND_FLOATS.fullmatch(str(name)):
                        raise self._refusal("data_type", name, "reads only mx_fp and nv_fp")
        elif self.method == "compressed-tensors":
            sparsity = self._section("sparsity_config").get("format")
            self._check_choice("sparsity_config.format", sparsity, ["dense"])
            is_mixed = self._choice("format", _COMPRESSED_FORMATS) == "mixed-precision"
            for name in self.every("format"):  # an FP8 layer among others raises when it is read
                if not (is_mixed and name == "float-quantized"):
                    self._check_choice("format", name, _COMPRESSED_FORMATS)
        elif self.method == "modelopt":
            self._choice("quant_algo", _MODELOPT_ALGORITHMS)
        elif self.method == "bitsandbytes" and self._values.get("load_in_8bit"):
            raise self._refusal("load_in_8bit", True, "reads only its 4-bit types")

    def _check_transforms(self) -> None:
        for key in filter(_TRANSFORM_KEY.search, self._distinct):
            if any(map(_is_set, self.every(key))):
                raise ValueError(
                    f"{quoted(key)} in {self.source} says that the weights need a "
                    "transform or an adapter at run time, which fastq4 does not support"
                )

    def _scopes(self) -> Iterator[dict[str, Any]]:
        yield self._values
        for key in _OVERRIDES:
            for override in self._section(key).values():
                if isinstance(override, dict):
                    yield override
                    if isinstance(override.get("weights"), dict):
                        yield override["weights"]

    def _section(self, key: str) -> dict[str, Any]:
        section = self._values.get(key)
        return section if isinstance(section, dict) else {}

    def _choice(self, key: str, choices: Collection[str]) -> str | None:
        """The key's value in lower case, or None if it is absent."""
        value = self._values.get(key)
        self._check_choice(key, value, choices)
        return value.lower() if value else None

    def _check_choice(self, key: str, value: object, choices: Collection[str]) -> None:
        if value is not None and not (isinstance(value, str) and value.lower() in choices):
            raise self._refusal(key, value, f"reads only {', '.join(choices)}")

    def _refusal(self, key: str, value: object, limit: str) -> ValueError:
        return ValueError(f"{key!r} is {quoted(value)} in {self.source}, but fastq4 {limit}")


def read_settings(folder: Path) -> Settings | None:
    """Returns None if the folder names no quantization method."""
    path = folder / "config.json"
    values = _in_config(path, read_json_file(path)) if path.exists() else {}
    values = {key: value for key, value in values.items() if value is not None}
    method, sources = values.get("quant_method"), [path.name] if values else []
    if method is None and (values.get("load_in_4bit") or values.get("load_in_8bit")):
        method = "bitsandbytes"  # its early folders name no method
    method = None if method is None else _method_name(method)

    for name, implied in SETTINGS_FILES.items():
        if method in (None, implied) and (folder / name).exists():
            beside = read_json_file(folder / name)
            if isinstance(beside.get("quantization"), dict):
                beside = beside["quantization"]
            for key in ("checkpoint_format", "format"):
                if beside.get(key) and values.get(key, beside[key]) != beside[key]:
                    raise file_error(folder / name, f"its {key!r} differs from that in config.json")
            sources, values = [*sources, name], beside | values
            method = _method_name(values.get("quant_method") or implied)
            break
    if method is None:
        return None
    values = {_OLD_KEYS.get(key, key): value for key, value in values.items()}
    return Settings(" or ".join(sources), method, values)


def check_settings(folder: Path) -> None:
    """`Settings.check`, which needs no weights. Its error starts with the folder's path."""
    settings = read_settings(folder)
    try:
        if settings:
            settings.check()
    except ValueError as cause:
        raise file_error(folder, str(cause)) from None


def _in_config(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    for scope in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(scope, dict) and (values := scope.get(key)):
                if not isinstance(values, dict):
                    raise file_error(path, f'"{key}" must be a JSON object, not {quoted(values)}')
                return values
    return {}


def _method_name(name: object) -> str:
    lower = str(name).lower()
    return _OTHER_NAMES.get(lower, lower)


def _is_set(value: object) -> bool:
    return any(map(_is_set, value.values())) if isinstance(value, dict) else bool(value)
