"""Builds model files for the tests of `load`, byte by byte or with the `gguf` package."""

import json
import struct

import gguf
import numpy as np

import fastq4

U8, U16, U32, I32, BOOL, STRING, ARRAY, U64 = 0, 2, 4, 5, 7, 8, 9, 10
F32, Q4_0, Q2_K, BF16, I2_S, Q1_0 = 0, 2, 10, 30, 36, 41

GGML_FORMATS = [
    name for name in fastq4.formats(readable=True) if name.upper() in dir(gguf.GGMLQuantizationType)
]


def text(value):
    raw = value if isinstance(value, bytes) else value.encode()
    return struct.pack("<Q", len(raw)) + raw


def key(name, code, payload):
    return text(name) + struct.pack("<I", code) + payload


def u32_key(name, value):
    return key(name, U32, struct.pack("<I", value))


def array(code, count, payload=b""):
    return struct.pack("<IQ", code, count) + payload


def record(name, shape, type_id=F32, offset=0):
    layout = f"<I{len(shape)}QIQ"
    return text(name) + struct.pack(layout, len(shape), *shape[::-1], type_id, offset)


def gguf_bytes(keys=(), records=(), data=b"", *, version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(records), len(keys))
    header += b"".join([*keys, *records])
    return header + bytes(-len(header) % alignment) + data


def safetensors_bytes(header, data=b""):
    raw = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(raw)) + raw + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_with_gguf(path, tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, fastq4.QTensor):
            kind = gguf.GGMLQuantizationType[tensor.format.upper()]
            writer.add_tensor(name, tensor.data, raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_every_type(writer):
    for bits in (8, 16, 32, 64):
        getattr(writer, f"add_uint{bits}")(f"u{bits}", 7)
        getattr(writer, f"add_int{bits}")(f"i{bits}", 7)
    writer.add_uint64("largest", 2**64 - 1)
    writer.add_int8("negative", -128)
    writer.add_float32("f32", 0.25)
    writer.add_float64("f64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "naïve\n")
    writer.add_array("strings", ["a", "", "日本"])
    writer.add_array("ints", [1, -2, 3])
    writer.add_array("floats", [0.5, -1.0])
    writer.add_array("bools", [True, False])
    writer.add_array("bytes", b"\x01\xff")


def values(tensor):
    return fastq4.dequantize(tensor) if isinstance(tensor, fastq4.QTensor) else tensor


def assert_same_tensors(model, tensors):
    assert sorted(model) == sorted(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(values(model[name]), values(tensor), strict=True)


def is_mapped(tensor):
    """Whether the tensor is a view of a read-only memory map, and so was not copied."""
    owner = tensor.data if isinstance(tensor, fastq4.QTensor) else tensor
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner is not None and memoryview(owner).readonly
