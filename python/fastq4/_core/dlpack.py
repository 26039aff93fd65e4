"""Views another library's tensor as a NumPy array, through DLPack."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _fastq4
from .formats import BFLOAT16_BITS

_CPU = (1, 0)
_CPU_DEVICES = (1, 3, 11)  # DLPack's codes for CPU memory, and memory pinned by CUDA and ROCm
_METAL = 8


class _Producer:
    """Wraps a tensor for `np.from_dlpack`, relabelling bfloat16, which NumPy refuses, as uint16."""

    is_bfloat16 = False

    def __init__(self, tensor: Any, is_unified: bool) -> None:
        self._tensor, self._is_unified = tensor, is_unified

    def __dlpack__(self, **options: Any) -> Any:
        capsule = None
        if self._is_unified:
            with contextlib.suppress(TypeError):  # older MLX takes no options, and needs none
                capsule = self._tensor.__dlpack__(**options | {"dl_device": _CPU})
        if capsule is None:
            capsule = self._tensor.__dlpack__(**options)
        if type(capsule).__name__ != "PyCapsule":
            raise BufferError(f"its __dlpack__ returned a {type(capsule).__name__}")
        self.is_bfloat16 = _fastq4.relabel_bfloat16(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU


def _device_type(tensor: Any) -> int | None:
    if not hasattr(tensor, "__dlpack_device__"):
        return _CPU[0]  # NumPy checks the device in the capsule
    try:
        return int(tensor.__dlpack_device__()[0])
    except (BufferError, ValueError):  # a device that DLPack lacks, such as PyTorch's meta
        return None


def _has_buffer(tensor: Any) -> bool:
    try:
        memoryview(tensor).release()
    except (BufferError, TypeError):
        return False
    return True


def can_move(value: object) -> bool:
    """Whether a view of `value` could dangle later, which is true of PyTorch tensors.

    DLPack keeps the tensor alive, but `share_memory_` and `resize_` give it new memory and free
    the old.
    """
    return hasattr(value, "untyped_storage")


def from_dlpack(tensor: Any) -> NDArray[Any]:
    device = _device_type(tensor)
    is_unified = device == _METAL and _has_buffer(tensor)  # MLX on a Mac: the CPU can read it
    if device not in _CPU_DEVICES and not is_unified:
        name = getattr(tensor, "device", f"DLPack type {device}")
        raise TypeError(f"it is on another device ({name}); move it to the CPU")
    # PyTorch refuses to export a tensor that needs a gradient, and negates lazily.
    if hasattr(tensor, "resolve_neg"):
        tensor = (tensor.detach() if tensor.requires_grad else tensor).resolve_neg()
    producer = _Producer(tensor, is_unified)
    try:
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError, ValueError) as cause:
        if not is_unified:
            raise
        remedy = "for an MLX array, pass numpy.array(x.astype(mlx.core.float32))"
        raise TypeError(f"the GPU's array was not exported ({cause}); {remedy}") from cause
    return array.view(BFLOAT16_BITS) if producer.is_bfloat16 else array
