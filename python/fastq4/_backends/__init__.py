"""Runs steps on the CPU or a GPU, and times them."""

from collections.abc import Callable

from .._core.primitives import Operand

# Gives an operand's slot and its byte offset there. Slot 0 is the program's scratch memory (the
# arena), and slot i is the i-th array that a run is given.
Locate = Callable[[Operand], tuple[int, int]]
