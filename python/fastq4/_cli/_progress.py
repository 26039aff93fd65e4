"""Shows on standard error how far a long command is, and how long it has left."""

import shutil
import sys
import time

from ._terminal import escape, note

_BAR = 20
_LOGGED_STEPS = 10  # lines that a log gets


class ProgressBar:
    """Call it with what is happening and the share that is done. Use it in a `with` statement."""

    def __init__(self) -> None:
        self._start, self._shown_at, self._step = time.monotonic(), -1.0, -1
        self._width = 0  # of the line on the terminal

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def __call__(self, what: str, done: float) -> None:
        if not done:  # a download may have come before
            self._start = time.monotonic()
        seconds = self.seconds
        left = f", {duration(seconds * (1 - done) / done)} left" if done >= 0.01 else ""
        text = f"{done:4.0%}{left}: {what}"
        if not sys.stderr.isatty():
            if (step := int(done * _LOGGED_STEPS)) > self._step:
                self._step = step
                note(text)
        elif not 0 <= seconds - self._shown_at < 0.2:
            bar = ("#" * int(done * _BAR)).ljust(_BAR)
            line = escape(f"[{bar}] {text}")[: shutil.get_terminal_size().columns - 1]
            self._shown_at, self._width = seconds, max(self._width, len(line))
            print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
