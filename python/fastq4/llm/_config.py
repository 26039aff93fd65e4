"""A model's configuration in one form for all file types, and a reader that validates settings."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._core.checks import FLOAT32_MAX, is_integer
from .._files.file import opening_files
from .._files.json_files import read_json as parse_json
from ._architectures import Architecture
from ._rope import Rope

T = TypeVar("T")

# The largest sizes that a checkpoint may claim. Each is several times what published models have.
MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_DIM = 512
MAX_WIDTH = 1 << 20  # the hidden and intermediate sizes
MAX_VOCAB = 1 << 22
MAX_CONTEXT = 1 << 31

REQUIRED: Any = object()

# Words in the name of a key or tensor that mean that the weights need a transform or an adapter
# at run time. Without it the model loads but gives noise.
TRANSFORM_WORDS = re.compile(
    r"hadamard|walsh|fwht|quarot|spinquant|convrot|rotat|permut|transforms?(?![a-z])"
    r"|^adapter\.|\.lora_[ab]\b",
    re.IGNORECASE,
)


class Attention(NamedTuple):
    """The settings that may differ from one layer to the next."""

    window: int | None
    rope: Rope


class Names(NamedTuple):
    """The names of a checkpoint's modules. Their tensors' names end in ".weight" and ".bias"."""

    embedding: str
    norm: str
    head: str
    layers: str  # the prefix before each layer's number
    modules: Mapping[str, str]  # each field of `Layer`, and its module's name within a layer
    is_ignored: Callable[[str], bool]  # whether a tensor that the decoder does not use is harmless
    fused_qkv: str | None = None  # a module that may hold the rows of Q, K and V in their place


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
    biases: str | None  # which of q, k, v and o have a bias; `None` means whichever are stored
    may_tie: bool  # whether one matrix may serve as both the embedding and the output head
    end_tokens: set[int]
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)
    has_dynamic_rope: bool = False  # whether its frequencies change past `trained_context`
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
        value = _whole_float_to_int(self.get(key, default))
        if not (is_integer(value) and least <= value <= most):
            raise self.refusal(key, f"an integer from {least} to {most}")
        return int(value)

    def number(self, key: str, default: Any = REQUIRED, least: float = 1e-30) -> float:
        value = self.get(key, None if key in self._values else default)  # null is an error
        if not ((is_integer(value) or isinstance(value, float)) and least <= value <= FLOAT32_MAX):
            raise self.refusal(key, f"a finite number, at least {least:g}")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        """For a number that is switched off by being absent, null or zero."""
        return self.number(key) if self.get(key) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (False, True):  # 0 and 1 pass too
            raise self.refusal(key, "true or false")
        return bool(value)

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
        ids = list(map(_whole_float_to_int, value if isinstance(value, list) else [value]))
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

    def unread(self) -> list[str]:
        """The keys that have not been read."""
        return [key for key in self._values if key not in self._read]


def _whole_float_to_int(value: Any) -> Any:
    """JSON files also spell integers as 8192.0 or 1e6."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if optional:
            return {}
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    with opening_files(mmap=False) as open_file:
        return parse_json(open_file(path), "the file", unique_keys=False)
