"""Fast 4-bit quantized kernels for language models, as zero-copy NumPy functions."""

import importlib as _importlib
import typing as _typing

from . import _fastq4, _released
from ._backends.dispatch import BackendUnavailable
from ._backends.profiler import profile
from ._calibration import quantize
from ._compiler.compile import compile
from ._core import imports as _imports
from ._core import threadpoolctl as _threadpoolctl
from ._core.formats import formats
from ._core.settings import configure, options
from ._info import get_cmake_dir, get_include, info
from ._layers import Experts, Layer, full_layer, moe_ffn, multi_layer_ffn, q4_matvec_pair
from ._ops.attention import causal_attention
from ._ops.dense import matmul, matmul_transb
from ._ops.elementwise import add, geglu, multiply, rms_norm, rope, scale
from ._ops.kv_cache import KVCache
from ._ops.products import q4_matvec, q4_vecmat
from ._ops.quantize import dequantize, quantize_q8
from ._ops.rows import concatenate, softmax, top_k
from ._tensor.q8 import Q8
from ._tensor.qtensor import QTensor

if _typing.TYPE_CHECKING:
    from ._files import FileFormatError, load, save
else:

    def __getattr__(name: str) -> object:
        """Imports these on first use. The file readers alone would double the import time."""
        if name in ("FileFormatError", "load", "save"):
            with _imports.lazy_import():
                value = getattr(_importlib.import_module("._files", __name__), name)
            value.__module__ = __name__
            return value
        if name in ("llm", "testing", "torch"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = _fastq4.VERSION

__all__ = [
    "Q8",
    "BackendUnavailable",
    "Experts",
    "FileFormatError",
    "KVCache",
    "Layer",
    "QTensor",
    "add",
    "causal_attention",
    "compile",
    "concatenate",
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
    "moe_ffn",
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
    "softmax",
    "top_k",
]

_threadpoolctl.register_pool()
_released.register_module_names()

# help() and pickle then use a function's public name, which does not move between releases.
for _name in set(__all__).intersection(globals()):
    globals()[_name].__module__ = __name__
