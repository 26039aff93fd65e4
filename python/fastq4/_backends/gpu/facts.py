"""What a GPU has, and why one cannot be used."""

from dataclasses import dataclass


class Unusable(Exception):
    """Why a back end cannot run, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True)
class Facts:
    """See fq_gpu_facts in csrc/runtime/gpu.h."""

    name: str
    architecture: str
    lacks: str
    is_apple: bool
    is_hardware: bool
    is_discrete: bool
    shares_memory: bool
    has_simd_groups: bool
    simd_width: int
    max_buffer_bytes: int
    max_operand_bytes: int
    working_set_bytes: int
    page_bytes: int
    wraps_files: bool
