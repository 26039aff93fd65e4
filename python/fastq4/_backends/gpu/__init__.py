"""The layer that the GPU back ends share. Each has shaders, and implements csrc/runtime/gpu.h.

A `GpuProgram` (program.py) runs a list of steps in three stages:

1. A planner for each primitive (products.py, attention.py, elementwise.py) adds kernel launches to
   a `Plan` (plan.py). A plan depends on shapes, but not on particular arrays.
2. A `Recording` (recording.py) binds the plan to device buffers (memory.py). It is made once for
   each set of weights and caches.
3. Each run copies the inputs in, submits the launches, and copies the results out.
"""

from .device import BACKENDS, Device, find_device, least_auto_work, open_device, tuning_for
from .program import GpuProgram, Unchecked, single_step
from .properties import Unusable

__all__ = [
    "BACKENDS",
    "Device",
    "GpuProgram",
    "Unchecked",
    "Unusable",
    "find_device",
    "least_auto_work",
    "open_device",
    "single_step",
    "tuning_for",
]
