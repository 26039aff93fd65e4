"""Registers the thread pool with threadpoolctl, whichever of the two packages is imported first.

threadpoolctl has no plug-in entry point. Importing it here would cost time, and would set
KMP_DUPLICATE_LIB_OK in the environment of programs that never use it, so an import hook waits
for someone else to import it.
"""

import ctypes
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _fastq4

_NAME = "threadpoolctl"


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "fastq4"
        filename_prefixes = ("libfastq4",)
        check_symbols = ("fastq4_get_threads", "fastq4_set_threads", "fastq4_version")

        def get_num_threads(self) -> int:
            threads = ctypes.c_int(1)  # unchanged if FASTQ4_THREADS is invalid
            self.dynlib.fastq4_get_threads(ctypes.byref(threads))
            return threads.value

        def set_num_threads(self, threads: int) -> None:
            """threadpoolctl restores a count by setting it again. If that count is the default,
            set 0, so that the default keeps following the affinity mask."""
            for count in (0, min(max(int(threads), 0), _fastq4.MAX_THREADS)):
                if self.get_num_threads() != threads:
                    self.dynlib.fastq4_set_threads(count)

        def get_version(self) -> str:
            self.dynlib.fastq4_version.restype = ctypes.c_char_p
            return self.dynlib.fastq4_version().decode()

    threadpoolctl.register(Controller)


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def register_pool() -> None:
    if sys.modules.get(_NAME) is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register(__import__(_NAME))  # this waits if another thread is still importing it
