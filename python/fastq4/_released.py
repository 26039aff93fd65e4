"""Keeps the private module names that old pickles refer to."""

import importlib
import sys
from types import ModuleType

from ._backends import profiler
from ._core.imports import lazy_import

# Pickle stores a function or a class as its module's name and its own. In the first release,
# public functions carried the names of these modules.
_FUNCTION_MODULES = (
    "_attention",
    "_compile",
    "_elementwise",
    "_files._load",
    "_files._save",
    "_formats",
    "_paths",
    "_products",
    "_quantize",
    "_settings",
)


class _GgufValues(ModuleType):
    """The classes in pickled GGUF metadata. The file readers are imported only when needed."""

    def __getattr__(self, name: str) -> object:
        if name not in ("Strings", "TypedFloat", "TypedInt"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        with lazy_import():
            return getattr(importlib.import_module("._files.gguf_values", __package__), name)


def register_module_names() -> None:
    package = sys.modules[__package__]
    sys.modules.update({f"{__package__}.{name}": package for name in _FUNCTION_MODULES})
    sys.modules[f"{__package__}._profile"] = profiler
    gguf_values = _GgufValues(f"{__package__}._files._gguf_values")
    sys.modules[gguf_values.__name__] = gguf_values
