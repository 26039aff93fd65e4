"""A lock around lazy imports, so that `fork` cannot happen in the middle of one.

The child would inherit the module's import lock without the thread that holds it, and hang.
"""

import threading
from contextlib import AbstractContextManager

from .system import register_at_fork

_lock = threading.RLock()


def lazy_import() -> AbstractContextManager[bool]:
    """Use as `with lazy_import():` around an import inside a function."""
    return _lock


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_replace_lock,
)
