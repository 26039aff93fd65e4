"""What the GPU back ends share. Each supplies only its shaders and csrc/runtime/gpu.h."""

from .device import BACKENDS, Device, find_device, open_device
from .facts import Unusable
from .program import GpuProgram, single_step

__all__ = [
    "BACKENDS",
    "Device",
    "GpuProgram",
    "Unusable",
    "find_device",
    "open_device",
    "single_step",
]
