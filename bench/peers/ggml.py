"""ggml's matmul and quantizers, called through the shared library that llama-cpp-python builds."""

import ctypes
import functools
import importlib.util
import resource
import subprocess
import sys
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import fastq4
from fastq4._core.formats import BY_CODE, Scaling

_F32 = 0
TYPES = {f.name: f.ggml_type for f in BY_CODE if f.scaling is Scaling.BLOCK and f.ggml_type}
_CONTEXT_BYTES = 8 << 20  # A context holds only the tensors' metadata; their data is in buffers.


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LogFunction = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_IGNORE_LOG = _LogFunction(lambda level, text, data: None)

# Each function's name after "ggml_", with its result type and argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "log_set": (None, _LogFunction, c_void_p),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_free": (None, c_void_p),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_dev_backend_reg": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@functools.cache
def _library() -> ctypes.CDLL:
    package = importlib.util.find_spec("llama_cpp")
    folder = Path(package.origin).with_name("lib") if package and package.origin else None
    found = (
        [p for p in folder.glob("libggml-cpu.*") if p.suffix in (".so", ".dylib")] if folder else []
    )
    if not found:
        raise ImportError("pip install llama-cpp-python")
    library = ctypes.CDLL(str(found[0]))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    library.ggml_log_set(_IGNORE_LOG, None)
    return library


def require(suite: str) -> None:
    """Exits with installation advice if ggml is missing."""
    try:
        _library()
    except ImportError as remedy:
        raise SystemExit(f"the {suite} suite needs llama.cpp's library: {remedy}") from None


def quantize(floats: Any, format: str) -> fastq4.QTensor:
    """Encodes a contiguous float32 matrix with ggml's quantizer, on one thread."""
    ggml, (rows, cols) = _library(), floats.shape
    data = np.empty((rows, ggml.ggml_row_size(TYPES[format], cols)), np.uint8)
    source, target = floats.ctypes.data, data.ctypes.data
    ggml.ggml_quantize_chunk(TYPES[format], source, target, 0, rows, cols, None)
    return fastq4.QTensor.from_buffer(data, format, floats.shape)


def _repacking_buffer_type(ggml: ctypes.CDLL, backend: int) -> int:
    device = ggml.ggml_backend_get_device(backend)
    address = ggml.ggml_backend_reg_get_proc_address(
        ggml.ggml_backend_dev_backend_reg(device), b"ggml_backend_dev_get_extra_bufts"
    )
    if address:
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        index = 0
        while extras[index]:
            if b"REPACK" in ggml.ggml_backend_buft_name(extras[index]):
                return int(extras[index])
            index += 1
    raise ImportError("this build of ggml has no repacked layouts")


@functools.cache
def can_repack(format: str) -> bool:
    """Whether ggml has a repacked layout for this format on this CPU.

    ggml crashes when asked for one that it lacks, so a child process tries it.
    """
    _library()
    probe = subprocess.run([sys.executable, __file__, format], capture_output=True)
    return probe.returncode == 0


class Product:
    """A ggml graph that multiplies `x` by each of `copies` copies of `w`."""

    def __init__(
        self, w: fastq4.QTensor, x: Any, *, copies: int, threads: int, repack: bool
    ) -> None:
        ggml = self._ggml = _library()
        data, ggml_type = w.data, TYPES[w.format]
        if w.scales is not None:  # nvfp4's factor, which llama.cpp applies outside the product
            x = x * w.scales[0, 0]
        self._shape = len(x), len(data)
        self._backend = self._owned(ggml.ggml_backend_cpu_init(), ggml.ggml_backend_free)
        ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        plain = ggml.ggml_backend_cpu_buffer_type()
        weight_buffer_type = _repacking_buffer_type(ggml, self._backend) if repack else plain

        settings = _InitParams(_CONTEXT_BYTES, None, True)
        model, work = (self._owned(ggml.ggml_init(settings), ggml.ggml_free) for _ in range(2))
        cols = x.shape[1]
        weights = [
            ggml.ggml_new_tensor_2d(model, ggml_type, cols, len(data)) for _ in range(copies)
        ]
        inputs = ggml.ggml_new_tensor_2d(work, _F32, cols, len(x))
        self._outputs = [ggml.ggml_mul_mat(work, tensor, inputs) for tensor in weights]
        self._graph = ggml.ggml_new_graph(work)
        for output in self._outputs:
            ggml.ggml_build_forward_expand(self._graph, output)

        for context, buffer_type in ((model, weight_buffer_type), (work, plain)):
            buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            self._owned(buffer, ggml.ggml_backend_buffer_free)
        for tensor, array in [(inputs, x), *((tensor, data) for tensor in weights)]:
            ggml.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)

    def _owned(self, handle: int, free: Any) -> int:
        """Returns the handle, and frees it when this object is collected."""
        if not handle:
            raise MemoryError("ggml could not allocate")
        weakref.finalize(self, free, handle)
        return handle

    def run(self) -> None:
        self._ggml.ggml_backend_graph_compute(self._backend, self._graph)

    def result(self) -> Any:
        self.run()
        y = np.empty(self._shape, np.float32)
        self._ggml.ggml_backend_tensor_get(self._outputs[-1], y.ctypes.data, 0, y.nbytes)
        return y


if __name__ == "__main__":  # the child process of `can_repack`
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ones = np.ones((16, 256), np.float32)
    Product(fastq4.quantize(ones, sys.argv[1]), ones, copies=1, threads=1, repack=True).run()
