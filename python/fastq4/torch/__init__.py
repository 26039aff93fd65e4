"""Quantized PyTorch layers. Their weights are frozen, and gradients flow to their input."""

try:
    import torch as _torch
except ModuleNotFoundError as _missing:
    if _missing.name != "torch":
        raise
    raise ModuleNotFoundError(
        'fastq4.torch needs PyTorch: pip install "fastq4[torch]"', name="torch"
    ) from None

if not hasattr(_torch.compiler, "is_exporting"):
    raise ImportError(f"fastq4.torch needs PyTorch 2.7 or later, not {_torch.__version__}")

from ._linear import Linear
from ._quantize import quantize_

__all__ = ["Linear", "quantize_"]
