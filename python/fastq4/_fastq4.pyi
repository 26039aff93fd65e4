"""Type stubs for the extension module in csrc/bindings/module.cpp."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._core.primitives import Matrix, Step
from ._core.settings import Settings

_Timings = list[tuple[str, int, int]] | None
_Bytes = NDArray[np.uint8]
_Words = NDArray[np.uint32]

VERSION: str
PANEL_ROWS: int
MAX_THREADS: int
MAX_CONCATENATED: int
MAX_PRODUCTS: int
MAX_AXES: int
MAX_HEAD_DIM: int
MAX_ROPE_DIM: int
MAX_REORDERED_WORDS: int
PRIMITIVES: list[str]
FIELDS: dict[str, tuple[str, ...]]

def formats() -> list[tuple[str, int, int, int, int, bool]]: ...
def isas() -> list[tuple[str, bool, bool]]: ...
def usable_cpus(root: str, /) -> int: ...
def forget_defaults() -> None: ...
def threads() -> int: ...
def set_threads(threads: int, /) -> None: ...
def relabel_bfloat16(capsule: object, /) -> bool: ...
def encode(w: Matrix, x: NDArray[np.float32], settings: Settings, /) -> None: ...
def repack(source: Matrix, target: Matrix, settings: Settings, /) -> None: ...
def transpose_codes(
    source: _Words, target: _Words, is_awq: bool, settings: Settings, /
) -> None: ...
def reorder_codes(
    source: _Words, target: _Words, order: NDArray[np.int32], bits: int, settings: Settings, /
) -> None: ...
def join_blocks(
    codes: _Bytes, scales: _Bytes, blocks: _Bytes, is_nvfp4: bool, settings: Settings, /
) -> None: ...
def read_memory(
    data: NDArray[np.uint8], streams: int, prefetch_bytes: int, settings: Settings, /
) -> int: ...
def multiply_in_registers(rounds: int, settings: Settings, /) -> int: ...
def run(primitive: int, step: Step, settings: Settings, timed: bool, /) -> _Timings: ...
def plain_matvec(w: Matrix, x: object, settings: Settings, /) -> NDArray[np.float32] | None: ...

class NativeProgram:
    def __init__(
        self,
        steps: list[tuple[int, Step]],
        locate: Callable[[Any], tuple[int, int]],
        arena_bytes: int,
        /,
    ) -> None: ...
    def run(
        self, arrays: tuple[NDArray[Any], ...], settings: Settings, timed: bool, /
    ) -> _Timings: ...
    def dump(self) -> tuple[bytes, bytes, int]: ...
