"""A GPU's properties, and the exception for a GPU that cannot be used."""

from dataclasses import dataclass


class Unusable(Exception):
    """A GPU back end cannot run. It holds the reason, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True)
class DeviceProperties:
    """fq_gpu_properties in csrc/runtime/gpu.h. The names are keys of `gpu-check --json`."""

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
