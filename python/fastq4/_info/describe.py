"""`info()`: the settings in force, and the instruction sets and back ends that can run here."""

from typing import Any

from .._core import _fastq4, settings
from .._core.imports import lazy_import


def info() -> dict[str, Any]:
    """Describes this installation and the calling thread's settings.

    The keys are `version`, `isa`, `isas` (those that can run here), `threads`, `backend` and
    `backends` (whether each is available, and why). Finding the back ends loads the GPU drivers.
    """
    current = settings.current()
    return {
        "version": _fastq4.VERSION,
        "isa": settings.isa_name(current.isa),
        "isas": list(settings._USABLE_ISAS),
        "threads": current.threads or _fastq4.threads(),
        "backend": current.backend,
        "backends": _describe_backends(),
    }


def _describe_backends() -> dict[str, dict[str, Any]]:
    with lazy_import():
        from .._backends import gpu

    backends: dict[str, dict[str, Any]] = {"cpu": {"available": True, "reason": "always available"}}
    for name in gpu.BACKENDS:
        try:
            found = gpu.find_device(name)
        except gpu.Unusable as fault:
            backends[name] = {"available": False, "reason": fault.reason}
            continue
        kind = "" if found.properties.is_hardware else ", which is software"
        backends[name] = {
            "available": True,
            "reason": f"found {found.properties.name}{kind}",
            "is_hardware": found.properties.is_hardware,
            "devices": [properties.name for properties in found.devices],
        }
    return backends
