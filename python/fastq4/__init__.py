"""Fast 4-bit quantized kernels for language models, as zero-copy NumPy functions."""

import importlib as _importlib
import typing as _typing

from . import _fastq4
from ._backends.profiler import profile
from ._compiler.compile import compile
from ._core import imports as _imports
from ._core import threadpoolctl as _threadpoolctl
from ._core.formats import formats
from ._core.settings import BackendUnavailable, configure, info, options
from ._info.paths import get_cmake_dir, get_include
from ._layers.transformer import Layer, full_layer, multi_layer_ffn, q4_matvec_pair
from ._ops.attention import KVCache, causal_attention
from ._ops.elementwise import add, geglu, multiply, rms_norm, rope, scale
from ._ops.products import matmul, matmul_transb, q4_matvec, q4_vecmat
from ._ops.quantize import Q8, dequantize, quantize, quantize_q8
from ._tensor.qtensor import QTensor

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
