"""fastq4.h through ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import fastq4

(PATH,) = Path(fastq4.get_include()).parent.glob("**/libfastq4*")
OK, BAD_ARGUMENT, NO_MEMORY, UNQUANTIZABLE = range(4)


class Storage(ctypes.Structure):
    _fields_ = (
        ("format", c_char_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("data", c_void_p),
        ("data_bytes", c_size_t),
        ("group_size", c_int),
        ("scale_format", c_char_p),
        ("scales", c_void_p),
        ("biases", c_void_p),
        ("scale_bytes", c_size_t),
        ("reserved", ctypes.c_uint64 * 4),
    )


_ARRAY, _TENSOR_OUT = (c_void_p, c_size_t), POINTER(c_void_p)
_SIGNATURES = {
    "api_version": (c_int,),
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "format_name": (c_char_p, c_int),
    "format_block": (c_int, c_char_p, POINTER(c_int), POINTER(c_int)),
    "view": (c_int, POINTER(Storage), _TENSOR_OUT),
    "quantize": (c_int, c_char_p, c_int, *_ARRAY, c_int64, _TENSOR_OUT),
    "pack": (c_int, c_void_p, _TENSOR_OUT),
    "describe": (c_int, c_void_p, POINTER(Storage)),
    "free": (None, c_void_p),
    "matvec": (c_int, c_void_p, *_ARRAY, *_ARRAY, c_int),
    "vecmat": (c_int, c_void_p, *_ARRAY, *_ARRAY),
    "dequantize": (c_int, c_void_p, c_int64, *_ARRAY),
    "set_threads": (c_int, c_int),
    "get_threads": (c_int, POINTER(c_int)),
    "get_isa": (c_int, POINTER(c_char_p)),
}
NAMES = {f"fastq4_{name}" for name in _SIGNATURES}


class _Functions:
    def __init__(self):
        library = ctypes.CDLL(str(PATH))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"fastq4_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)


c = _Functions()


def floats(array):
    """The two arguments that stand for an array."""
    return array.ctypes.data, array.size
