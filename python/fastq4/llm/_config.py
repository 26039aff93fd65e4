"""A model's configuration in one form for all file types, and a reader that validates settings."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import FileFormatError
from .._core.arrays import Floats
from .._core.checks import FLOAT32_MAX, is_integer
from ._architectures import Architecture

T = TypeVar("T")

MAX_LAYERS = 1024
MAX_HEAD_DIM = 512
REQUIRED: Any = object()


class Attention(NamedTuple):
    """The fields of `Layer` that may differ from one layer to the next."""

    window: int | None
    rope_base: float
    rope_factors: Floats | None


class Names(NamedTuple):
    """The names of a checkpoint's modules. Their tensors' names end in ".weight" and ".bias"."""

    embedding: str
    norm: str
    head: str
    layers: str  # the prefix before each layer's number
    modules: Mapping[str, str]  # each field of `Layer`, and its module's name within a layer
    ignored: str  # a regular expression for the tensors that the decoder does not need


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that is needed to build a decoder, apart from the tensors."""

    architecture: Architecture
    names: Names
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: list[Attention]
    trained_context: int
    eps: float
    activation: str
    attn_scale: float | None
    biases: str  # which of the projections q, k, v and o have a bias
    may_tie: bool  # whether the embedding is also the output head when no head is stored
    end_tokens: set[int]
    rope_style: str = "half"
    norm_offset: float = 0.0
    ternary: str | None = None  # how BitNet weights are stored; see _ternary.py


class Settings:
    """Reads values from config.json or GGUF metadata. Its errors name the file and the key."""

    def __init__(
        self,
        source: Path,
        values: Mapping[str, Any],
        prefix: str = "",
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.source, self._values, self._prefix = source, values, prefix
        self._defaults, self._read = defaults or {}, set[str]()

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.source}: {self._prefix + key!r} {problem}")

    def refusal(self, key: str, wanted: str) -> ValueError:
        return self.error(key, f"is {reprlib.repr(self.get(key))}, but must be {wanted}")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key, self._defaults.get(key))
        if value is None and default is REQUIRED:
            raise self.error(key, "is missing")
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return default if value is None else value

    def integer(self, key: str, default: Any = REQUIRED, least: int = 1, most: int = 2**31) -> int:
        value = self.get(key, default)
        if not (is_integer(value) and least <= value <= most):
            raise self.refusal(key, f"an integer from {least} to {most}")
        return int(value)

    def number(self, key: str, default: Any = REQUIRED, least: float = 1e-30) -> float:
        value = self.get(key, None if key in self._values else default)  # null is no number
        if not ((is_integer(value) or isinstance(value, float)) and least <= value <= FLOAT32_MAX):
            raise self.refusal(key, f"a finite number, at least {least:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refusal(key, "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: Any = REQUIRED) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            listed = ", ".join(choices)
            raise self.error(key, f"is {reprlib.repr(value)}, but fastq4 supports only {listed}")
        return choices[value]

    def only(self, key: str, supported: object) -> None:
        """Refuses the setting unless it is absent or equals `supported`."""
        if (value := self.get(key, supported)) != supported:
            raise self.error(key, f"is {reprlib.repr(value)}, but fastq4 supports only {supported}")

    def token_ids(self, key: str) -> set[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(map(is_integer, ids)):
            raise self.refusal(key, "a token id or a list of them")
        return set(map(int, ids))

    def array(self, key: str, kind: type[T], length: int | None = None) -> Sequence[T]:
        """A GGUF array, whose items all have one type."""
        items = self.get(key, REQUIRED)
        is_array = isinstance(items, Sequence) and not isinstance(items, str)
        if not (is_array and items and isinstance(items[0], kind) and length in (None, len(items))):
            raise self.refusal(key, f"an array of {length or 'some'} values of {kind.__name__}")
        return items

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refusal(key, "an object")
        return Settings(self.source, values, f"{self._prefix}{key}.", defaults)

    def refuse_unread(self, harmless: str = "") -> None:
        """Refuses each unread key, unless its value is falsy or it matches `harmless`."""
        for key in sorted(self._values.keys() - self._read):
            if not re.fullmatch(harmless, key, re.VERBOSE) and (value := self.get(key)):
                raise self.error(
                    key, f"is {reprlib.repr(value)}, a setting that fastq4 does not support"
                )


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if optional:
            return {}
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise FileFormatError(f"{path}: must hold a JSON object, not {type(values).__name__}")
    return values
