"""ggml's matmul and quantizers, called through the shared library that llama-cpp-python builds."""

import ctypes
import functools
import importlib.util
import re
import subprocess
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import fastq4
from fastq4._core.formats import BY_CODE, Scaling
from fastq4.testing import weights_like

_LIBRARY_NAME = r"(lib)?ggml-(base|cpu)\.(so|dylib|dll)"
_F32, _I32 = 0, 26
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
    "new_tensor_3d": (c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64),
    "mul_mat_id": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "swiglu_split": (c_void_p, c_void_p, c_void_p, c_void_p),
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
def _library() -> Any:
    """An object with each function of `_SIGNATURES`, from whichever of ggml's libraries has it."""
    package = importlib.util.find_spec("llama_cpp")
    files = Path(package.origin).with_name("lib").glob("*") if package and package.origin else []
    found = [p for p in sorted(files) if re.fullmatch(_LIBRARY_NAME, p.name)]
    if not any("cpu" in path.name for path in found):
        raise ImportError("pip install llama-cpp-python")
    parts, library = [ctypes.CDLL(str(path)) for path in found], SimpleNamespace()
    for short_name, (result, *arguments) in _SIGNATURES.items():
        name = f"ggml_{short_name}"
        function = next(getattr(part, name) for part in parts if hasattr(part, name))
        function.restype, function.argtypes = result, arguments
        setattr(library, name, function)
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


def _repacking_buffer_type(ggml: Any, backend: int) -> int:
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


class _Graph:
    """A ggml graph on the CPU. Its weights are in the context `_model`, and the rest in `_work`."""

    def __init__(self, threads: int) -> None:
        ggml = self._ggml = _library()
        self._backend = self._owned(ggml.ggml_backend_cpu_init(), ggml.ggml_backend_free)
        ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        settings = _InitParams(_CONTEXT_BYTES, None, True)
        self._model, self._work = (
            self._owned(ggml.ggml_init(settings), ggml.ggml_free) for _ in range(2)
        )

    def _build(
        self,
        contents: Sequence[tuple[int, Any]],
        outputs: Sequence[int],
        shape: tuple[int, ...],
        repack: bool,
    ) -> None:
        """Allocates the tensors and fills those in `contents`. `shape` is that of each output."""
        ggml, self._last, self._shape = self._ggml, outputs[-1], shape
        self._graph = ggml.ggml_new_graph(self._work)
        for output in outputs:
            ggml.ggml_build_forward_expand(self._graph, output)

        plain = ggml.ggml_backend_cpu_buffer_type()
        weight_buffer_type = _repacking_buffer_type(ggml, self._backend) if repack else plain
        for context, buffer_type in ((self._model, weight_buffer_type), (self._work, plain)):
            buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            self._owned(buffer, ggml.ggml_backend_buffer_free)
        for tensor, array in contents:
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
        self._ggml.ggml_backend_tensor_get(self._last, y.ctypes.data, 0, y.nbytes)
        return y


class Product(_Graph):
    """Multiplies `x` by each of `copies` copies of `w`."""

    def __init__(
        self, w: fastq4.QTensor, x: Any, *, copies: int, threads: int, repack: bool
    ) -> None:
        super().__init__(threads)
        ggml, data, (rows, cols) = self._ggml, w.data, w.shape
        if w.scales is not None:  # nvfp4's factor, which llama.cpp applies outside the product
            x = x * w.scales[0, 0]
        weights = [
            ggml.ggml_new_tensor_2d(self._model, TYPES[w.format], cols, rows) for _ in range(copies)
        ]
        inputs = ggml.ggml_new_tensor_2d(self._work, _F32, cols, len(x))
        outputs = [ggml.ggml_mul_mat(self._work, tensor, inputs) for tensor in weights]
        contents = [(inputs, x), *((tensor, data) for tensor in weights)]
        self._build(contents, outputs, (len(x), rows), repack)


class ExpertProducts(_Graph):
    """Three `mul_mat_id` and a SwiGLU for each batch, with no routing and no weighted sum.

    `stacks` are the gate, up and down. `x` is (batches, tokens, hidden), and `chosen` is
    (batches, tokens, k). The result is the last batch's (tokens, k, hidden).
    """

    def __init__(
        self, stacks: Sequence[fastq4.QTensor], x: Any, chosen: Any, *, threads: int, repack: bool
    ) -> None:
        super().__init__(threads)
        ggml, work, (_, tokens, k), hidden = self._ggml, self._work, chosen.shape, x.shape[-1]
        contents = [
            (ggml.ggml_new_tensor_3d(self._model, TYPES[w.format], *w.shape[::-1]), w.data)
            for w in stacks
        ]
        (gate, up, down), outputs = (tensor for tensor, _ in contents), []
        for vectors, experts in zip(x, chosen.astype(np.int32), strict=True):
            h = ggml.ggml_new_tensor_3d(work, _F32, hidden, 1, tokens)
            ids = ggml.ggml_new_tensor_2d(work, _I32, k, tokens)
            contents += [(h, vectors), (ids, experts)]
            halves = [ggml.ggml_mul_mat_id(work, w, h, ids) for w in (gate, up)]
            outputs.append(
                ggml.ggml_mul_mat_id(work, down, ggml.ggml_swiglu_split(work, *halves), ids)
            )
        self._build(contents, outputs, (tokens, k, hidden), repack)


if __name__ == "__main__":  # the child process of `can_repack`
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ones = np.ones((16, 256), np.float32)
    Product(weights_like(ones, sys.argv[1]), ones, copies=1, threads=1, repack=True).run()
