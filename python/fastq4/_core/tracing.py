"""Tells the layers below the compiler whether the calling thread is tracing a function."""

import threading
from typing import Any, Protocol


class Tracer(Protocol):
    """What the compiler provides while it traces."""

    def begin(self, function: str, backend: str | None) -> Any:
        """Returns a `Call` that records its steps instead of running them."""

    def note_setting(self, value: Any) -> None:
        """Says that `value`, such as an `eps`, is about to be stored in a step as a number."""


class _ThreadState(threading.local):
    tracer: Tracer | None = None


tracing = _ThreadState()


def refuse_while_tracing(what: str, remedy: str) -> None:
    if tracing.tracer is not None:
        raise TypeError(f"{what} cannot be traced; {remedy}")
