"""Runs a function once another package has imported one of its modules."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher(importlib.abc.MetaPathFinder):
    """Finds the module as the other finders do, and wraps its loader."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_searching = name, callback, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._callback)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: Any, callback: Callable[[], None]) -> None:
        self._spec, self._loader, self._callback = spec, spec.loader, callback

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # which tracebacks ask for the source
        self._loader.exec_module(module)
        self._callback()
