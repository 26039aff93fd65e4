"""Keeps the private module names that old pickles refer to."""

import sys

from ._backends import profiler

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


def register_module_names() -> None:
    package = sys.modules[__package__]
    sys.modules.update({f"{__package__}.{name}": package for name in _FUNCTION_MODULES})
    sys.modules[f"{__package__}._profile"] = profiler
