"""Reads and validates the values in a model's JSON files and GGUF metadata."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .._core.checks import FLOAT32_MAX, is_integer
from .._files.file import opening_files
from .._files.json_files import read_json as parse_json

T = TypeVar("T")

REQUIRED: Any = object()


class MetadataReader:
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

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "MetadataReader":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refusal(key, "an object")
        return MetadataReader(self.source, values, f"{self._prefix}{key}.", defaults)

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


def section(path: Path, metadata: Mapping[str, Any], name: str) -> MetadataReader:
    return MetadataReader(path, keys_under(metadata, f"{name}."), f"{name}.")


def keys_under(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
