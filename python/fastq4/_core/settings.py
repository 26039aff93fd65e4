"""Where and how calls run: the back end, threads, instruction set and strategy."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _fastq4
from .checks import choice, integer
from .system import register_at_fork
from .tracing import refuse_while_tracing


class Settings(NamedTuple):
    """The settings of one call. The native code reads the first three by position."""

    isa: int
    threads: int  # 0 means the process-wide count, which the C API and threadpoolctl also set
    strategy: int
    backend: str


_ISAS = _fastq4.isas()
_ISA_NAMES = [name for name, _, _ in _ISAS]
_USABLE_ISAS = {name: code for code, (name, built, runs) in enumerate(_ISAS) if built and runs}
_STRATEGIES = {"auto": 4, "activation-parallel": 1, "weight-parallel": 2, "no-parallel": 3}
BACKEND_NAMES = dict.fromkeys(("cpu", "metal", "vulkan", "auto"))
_UNCHANGED: Any = ...


class _ThreadState(threading.local):
    overrides: tuple[dict[str, Any], ...] = ()  # one for each open `options` block
    resolved: tuple[object, Settings] | None = None  # (`_configured`, the settings for it)


_thread = _ThreadState()
_configured: dict[str, Any] = {}  # always replaced whole, so that other threads see the change
_configuring = threading.Lock()


def isa_name(code: int) -> str:
    return _ISAS[code][0]


def _isa_code(function: str, name: str, isa: object) -> int:
    choice(function, name, isa, dict.fromkeys(_ISA_NAMES))
    if isa in _USABLE_ISAS:
        return _USABLE_ISAS[str(isa)]
    is_built = any(built for known, built, _ in _ISAS if known == isa)
    cause = "this CPU lacks it" if is_built else "this build has no kernels for it"
    usable = ", ".join(_USABLE_ISAS)
    raise ValueError(f"{function}: {name} is {isa!r}, but {cause}; usable here: {usable}")


def _parse(function: str, key: str, value: Any, name: str | None = None) -> Any:
    name = name or key
    if key == "threads":
        return integer(function, name, value, 1, _fastq4.MAX_THREADS)
    if key == "isa":
        return _isa_code(function, name, value)
    if key == "strategy":
        return choice(function, name, value, _STRATEGIES)
    choice(function, name, value, BACKEND_NAMES)
    return value


@functools.cache
def _default(key: str) -> Any:
    variable = f"FASTQ4_{key.upper()}"
    text = os.environ.get(variable, "").strip().lower() if key in ("isa", "backend") else ""
    if text:
        return _parse("fastq4", key, text, variable)
    fastest = _fastq4.fastest_isa()
    return {"isa": fastest, "threads": 0, "strategy": _STRATEGIES["auto"], "backend": "cpu"}[key]


def _forget_defaults() -> None:
    """Runs after `fork`, since a worker often gets its own affinity mask or environment."""
    global _configured, _configuring
    _default.cache_clear()
    _configured, _configuring = dict(_configured), threading.Lock()


register_at_fork(after_in_child=_forget_defaults)


def current() -> Settings:
    """The calling thread's settings."""
    resolved, configured = _thread.resolved, _configured
    if resolved is None or resolved[0] is not configured:
        given = functools.reduce(operator.or_, _thread.overrides, configured)
        values = (given[key] if key in given else _default(key) for key in Settings._fields)
        _thread.resolved = resolved = (configured, Settings(*values))
    return resolved[1]


def for_call(function: str, backend: str | None) -> Settings:
    """The calling thread's settings, with the call's own back end if it names one."""
    settings = current()
    if backend is None or backend is settings.backend:
        return settings
    choice(function, "backend", backend, BACKEND_NAMES)
    return settings._replace(backend=backend)


def configure(
    *,
    backend: str | None = _UNCHANGED,
    threads: int | None = _UNCHANGED,
    isa: str | None = _UNCHANGED,
    strategy: str | None = _UNCHANGED,
) -> None:
    """Sets process-wide defaults. They override FASTQ4_BACKEND, FASTQ4_THREADS and FASTQ4_ISA.

    An omitted argument keeps its value. `None` resets it to the environment variable or the
    built-in default. Defaults are looked up again, so `configure()` notices a new affinity mask.
    """
    global _configured
    given = {"backend": backend, "threads": threads, "isa": isa, "strategy": strategy}
    changes = {
        key: None if value is None else _parse("configure", key, value)
        for key, value in given.items()
        if value is not _UNCHANGED
    }
    with _configuring:
        _default.cache_clear()
        _fastq4.forget_defaults()
        if "threads" in changes:
            _fastq4.set_threads(changes.pop("threads") or 0)
        _configured = {k: new for k, new in (_configured | changes).items() if new is not None}


@contextlib.contextmanager
def options(
    *,
    backend: str | None = None,
    threads: int | None = None,
    isa: str | None = None,
    strategy: str | None = None,
) -> Iterator[None]:
    """Overrides `configure` for the calling thread, inside a `with` block.

    An operation's own `backend` argument overrides both.
    """
    refuse_while_tracing("options:", "put it around the compiled function's call")
    given = {"backend": backend, "threads": threads, "isa": isa, "strategy": strategy}
    parsed = {k: _parse("options", k, value) for k, value in given.items() if value is not None}
    _thread.overrides, _thread.resolved = (*_thread.overrides, parsed), None
    try:
        yield
    finally:  # in coroutines, blocks may end in any order
        _thread.overrides = tuple(other for other in _thread.overrides if other is not parsed)
        _thread.resolved = None
