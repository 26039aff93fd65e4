"""Fast 4-bit quantized kernels for language models, as zero-copy NumPy functions."""

import importlib as _importlib
import typing as _typing

from . import _fastq4, _imports, _threadpoolctl
from ._attention import KVCache, causal_attention
from ._compile import compile
from ._elementwise import add, geglu, multiply, rms_norm, rope, scale
from ._formats import formats
from ._layers import Layer, full_layer, multi_layer_ffn, q4_matvec_pair
from ._paths import get_cmake_dir, get_include
from ._products import matmul, matmul_transb, q4_matvec, q4_vecmat
from ._profile import profile
from ._quantize import Q8, dequantize, quantize, quantize_q8
from ._settings import BackendUnavailable, configure, info, options
from ._tensor import QTensor

if _typing.TYPE_CHECKING:
    from ._files import FileFormatError, load, save
else:

    def __getattr__(name: str) -> object:
        """The file readers would double the time to import fastq4, so they wait until used."""
        if name in ("FileFormatError", "load", "save"):
            with _imports.late_import():
                return getattr(_importlib.import_module("._files", __name__), name)
        if name in ("llm", "testing", "torch"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = _fastq4.VERSION

_threadpoolctl.announce_pool()

__all__ = [
    "Q8",
    "BackendUnavailable",
    "FileFormatError",
    "KVCache",
    "Layer",
    "QTensor",
    "add",
    "causal_attention",
    "compile",
    "configure",
    "dequantize",
    "formats",
    "full_layer",
    "geglu",
    "get_cmake_dir",
    "get_include",
    "info",
    "load",
    "matmul",
    "matmul_transb",
    "multi_layer_ffn",
    "multiply",
    "options",
    "profile",
    "q4_matvec",
    "q4_matvec_pair",
    "q4_vecmat",
    "quantize",
    "quantize_q8",
    "rms_norm",
    "rope",
    "save",
    "scale",
]
