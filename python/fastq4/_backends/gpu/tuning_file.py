"""Reads and writes the file in which `bench/run.py tune` keeps each GPU's `Tuning`.

It is JSON: {back end: {device name: {field: value}}}. A missing field has its default.
"""

import dataclasses
import json
import os
import warnings
from pathlib import Path
from typing import Any

from ..._core import system
from .tuning import CANDIDATES, DEFAULTS, Tuning

Tunings = dict[tuple[str, str], Tuning]  # by back end and device name


def path() -> Path:
    if named := os.environ.get("FASTQ4_TUNING"):
        return Path(named)
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "fastq4", "tuning.json")


def read() -> Tunings:
    """The file's tunings. One that is damaged costs only speed, so it warns and gives none."""
    try:
        return _parse(json.loads(path().read_bytes() or "{}"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as fault:
        remedy = "delete it, or run `python bench/run.py tune` again"
        message = f"fastq4 ignores its tuning file {str(path())!r}: {fault}; {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return {}


def write(backend: str, device_name: str, tuning: Tuning) -> None:
    """Replaces one device's tuning, and keeps the others'."""
    document: dict[str, dict[str, Any]] = {}
    for (kind, name), each in (read() | {(backend, device_name): tuning}).items():
        fields = dataclasses.asdict(each)
        document.setdefault(kind, {})[name] = {key: fields[key] for key in CANDIDATES[kind]}
    target = path().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists() and not target.is_file():
        raise OSError(f"{target} is not a regular file")
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    system.replace(partial, target)


def _parse(document: object) -> Tunings:
    tunings = {}
    for backend, devices in _items(document):
        if backend not in DEFAULTS:
            raise ValueError(f"{backend!r:.60} is not a GPU back end")
        for name, fields in _items(devices):
            for field, value in _items(fields):
                if field not in CANDIDATES[backend]:
                    raise ValueError(f"there is no setting {field!r:.60}")
                allowed = CANDIDATES[backend][field]  # the shaders are right only with these
                if type(value) is not int or value not in allowed:
                    raise ValueError(f"{field} is {value!r:.60}, but must be one of {allowed}")
            tunings[backend, name] = dataclasses.replace(DEFAULTS[backend], **fields)
    return tunings


def _items(value: object) -> list[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, not {value!r:.60}")
    return list(value.items())
