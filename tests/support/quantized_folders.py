"""Quantized layers built by hand, code by code, from each library's description of its layout.

Each function returns a layer's tensors by suffix, and its values as (outputs, inputs).
"""

import json

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
BF16 = np.dtype(ml_dtypes.bfloat16)
# fmt: off
LEVELS = {
    "nf4": np.float32([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ]),
    "fp4": np.float32([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12,
}
# fmt: on


def write_folder(folder, tensors, config):
    """The header's length is odd, so that no tensor is aligned."""
    names = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
    header, data = {}, b""
    for name, array in tensors.items():
        dtype = names.get(array.dtype.name, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pack(codes, bits):
    """Packs the last axis as a bit stream in int32 words, with the first code lowest."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


def integer_layer(rng, shape, bits, group_size, symmetric, shuffled, dtype):
    rows, cols = shape
    g_idx = np.arange(cols, dtype=np.int32) // (group_size if group_size > 0 else cols)
    count = int(g_idx[-1]) + 1
    g_idx = rng.permutation(g_idx) if shuffled else g_idx
    codes = rng.integers(1 << bits, size=shape)
    zeros = rng.integers(1 << bits, size=(rows, count))
    if symmetric:
        zeros[:] = 1 << (bits - 1)
    scales = (rng.uniform(1, 3, (rows, count)) / cols**0.5 / (1 << bits)).astype(dtype)
    values = scales.astype(np.float64)[:, g_idx] * (codes - zeros[:, g_idx])
    return codes, zeros, scales, g_idx, values.astype(np.float32)


def gptq(rng, shape, bits=4, group_size=128, sym=False, desc_act=False, version=1):
    codes, zeros, scales, g_idx, values = integer_layer(
        rng, shape, bits, group_size, sym, desc_act, np.float16
    )
    qzeros = pack(zeros.T, bits)
    if version == 1 and 32 % bits:
        qzeros = pack((zeros.T - 1) % (1 << bits), bits)
    elif version == 1:  # as GPTQModel writes it, with borrows between the fields
        qzeros -= np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    parts = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
    return parts, values


def awq(rng, shape, group_size=128):
    codes, zeros, scales, _, values = integer_layer(
        rng, shape, 4, group_size, False, False, np.float16
    )
    outputs = (np.arange(0, shape[0], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    qweight, qzeros = (pack(array[outputs].T, 4) for array in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def compressed(rng, shape, bits=4, group_size=128, symmetric=True, actorder=False, dtype=BF16):
    codes, zeros, scales, g_idx, values = integer_layer(
        rng, shape, bits, group_size, symmetric, actorder, dtype
    )
    parts = {"weight_packed": pack(codes, bits), "weight_scale": scales}
    parts["weight_shape"] = np.array(shape, np.int64)
    if not symmetric:
        parts["weight_zero_point"] = pack(zeros.T, bits).T
    if actorder:
        parts["weight_g_idx"] = g_idx
    return parts, values


def fp4_layer(rng, shape, format):
    """Returns the packed codes, the scales as stored, and each weight's level and scale."""
    codes, group = rng.integers(16, size=shape), 16 if format == "nvfp4" else 32
    scales = rng.integers(118, 124, (*shape[:-1], shape[-1] // group), np.uint8)
    floats = scales.view(E4M3) if format == "nvfp4" else 2.0 ** (scales - 127.0)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)
    stored = floats if format == "nvfp4" else scales
    return packed, stored, E2M1[codes], floats.astype(np.float32).repeat(group, -1)


def compressed_fp4(rng, shape, format):
    packed, stored, levels, scales = fp4_layer(rng, shape, format)
    parts = {"weight_packed": packed, "weight_scale": stored}
    if format == "mxfp4":
        return parts, levels * scales
    parts |= {"weight_global_scale": np.float32([12345]), "input_global_scale": np.float32([7])}
    return parts, levels * (scales / np.float32(12345))


def modelopt(rng, shape, pre_quant_scale=False):
    packed, stored, levels, scales = fp4_layer(rng, shape, "nvfp4")
    factor = np.array(9e-5, np.float32)
    parts = {"weight": packed, "weight_scale": stored, "weight_scale_2": factor}
    parts["input_scale"] = np.array(7, np.float32)
    values = levels * (scales * factor)
    if pre_quant_scale:
        parts["pre_quant_scale"] = rng.uniform(0.5, 2, shape[1]).astype(BF16)
        values *= parts["pre_quant_scale"].astype(np.float32)
    return parts, values


def bitsandbytes(rng, shape, format="nf4", blocksize=64, nested=False):
    size = shape[0] * shape[1]
    codes, blocks = rng.integers(16, size=size + size % 2, dtype=np.uint8), -(-size // blocksize)
    absmax = rng.uniform(0.1, 0.2, blocks).astype(np.float32)
    state = {"quant_type": format, "blocksize": blocksize, "dtype": "bfloat16", "shape": shape}
    parts = {"weight": (codes[0::2] << 4 | codes[1::2])[:, None], "weight.absmax": absmax}
    if nested:
        table = np.linspace(-1, 1, 256, dtype=np.float32)
        outer = rng.uniform(0.01, 0.05, -(-blocks // 256)).astype(np.float32)
        parts["weight.absmax"] = inner = rng.integers(256, size=blocks, dtype=np.uint8)
        parts |= {"weight.nested_quant_map": table, "weight.nested_absmax": outer}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.15}
        absmax = table[inner] * outer[np.arange(blocks) // 256] + np.float32(0.15)
    parts["weight.quant_map"] = LEVELS[format]
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    parts[f"weight.quant_state.bitsandbytes__{format}"] = text
    values = LEVELS[format][codes[:size]] * absmax[np.arange(size) // blocksize]
    return parts, values.reshape(shape)


def gptq_settings(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | changes


def compressed_settings(format="pack-quantized", **weights):
    weights = {"num_bits": 4, "type": "int", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
AUTO_ROUND_FP4 = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}
