"""Adds up the progress of steps of different lengths."""

from collections.abc import Callable


class Progress:
    """Declare every step before the first begins. `show` gets a text and the share done."""

    def __init__(self, show: Callable[[str, float], None] | None) -> None:
        self._show, self._total, self._done = show or (lambda *_: None), 0.0, 0.0
        self._show("Starting", 0.0)

    def step(self, cost: float) -> Callable[[str, float], None]:
        """Returns a function that takes a text, and each further share of this step."""
        self._total += cost

        def advance(what: str, share: float) -> None:
            self._done += share * cost
            self._show(what, min(self._done / self._total, 0.99))

        return advance

    def finish(self) -> None:
        self._show("Done", 1.0)
