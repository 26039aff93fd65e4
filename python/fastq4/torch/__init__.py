"""Quantized PyTorch layers. Their weights are frozen, and gradients flow to their input."""

import contextlib as _contextlib
import importlib as _importlib
import importlib.util as _util
import typing as _typing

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
from ._import_hook import after_import as _after_import
from ._linear import Linear
from ._quantize import quantize_

if _typing.TYPE_CHECKING:
    from ._transformers import Fastq4Config, from_pretrained

__all__ = ["Embedding", "Experts", "Linear", "quantize_"]
if _util.find_spec("transformers") is not None:
    __all__ += ["Fastq4Config", "from_pretrained"]


def __getattr__(name: str) -> object:
    """Importing transformers takes seconds, so it waits until one of these names is used."""
    if name not in ("Fastq4Config", "from_pretrained"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(_importlib.import_module("._transformers", __name__), name)
    except ImportError as error:
        raise ImportError(
            f"fastq4.torch.{name} needs transformers 5.27 or later: "
            'pip install "fastq4[transformers]"'
        ) from error


def _register_quantizer() -> None:
    """transformers needs it to load a saved model. One that is too old must still import."""
    with _contextlib.suppress(Exception):
        _importlib.import_module("._transformers", __name__)


_after_import("transformers.modeling_utils", _register_quantizer)
