"""Keeps `fork` out of the imports that wait for first use.

A child would inherit the module's lock from a thread that it lacks, and wait for it for ever.
"""

import os
import threading
from contextlib import AbstractContextManager

_importing = threading.RLock()


def late_import() -> AbstractContextManager[bool]:
    """For a `with` block around an import that may be a module's first."""
    return _importing


def _renew() -> None:
    global _importing
    _importing = threading.RLock()


os.register_at_fork(
    before=lambda: _importing.acquire(),
    after_in_parent=lambda: _importing.release(),
    after_in_child=_renew,
)
