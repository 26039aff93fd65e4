"""What this installation can do: `info()`, the GPU self-check, and the C library's paths."""

from typing import Any

from .._backends import dispatch
from .._core.imports import lazy_import
from .describe import info
from .paths import get_cmake_dir, get_include

__all__ = ["get_cmake_dir", "get_include", "info"]


def _self_check(device: Any, variants: Any) -> bool:
    with lazy_import():  # it loads the GPU layer
        from . import gpu_check

    return gpu_check.passes_self_check(device, variants)


dispatch.self_checks.append(_self_check)
