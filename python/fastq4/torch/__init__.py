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

from ._embedding import Embedding
from ._experts import Experts
from ._linear import Linear
from ._quantize import quantize_

__all__ = ["Embedding", "Experts", "Linear", "quantize_"]

try:  # Importing it registers the quantizer, which transformers needs to load a saved model.
    from ._transformers import Fastq4Config, from_pretrained
except Exception as _error:  # the layers must work beside any transformers, even a broken one
    _cause = _error

    def __getattr__(name: str) -> object:
        if name not in ("Fastq4Config", "from_pretrained"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        raise ImportError(
            f"fastq4.torch.{name} needs transformers 5.27 or later: "
            'pip install "fastq4[transformers]"'
        ) from _cause
else:
    __all__ += ["Fastq4Config", "from_pretrained"]
