"""The CPU products of bitsandbytes and MLX, each in its own formats.

Each function takes weights, activations and a thread count, and returns a call to time, which gives
a NumPy array. If its library is missing, it raises ImportError.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from peers.libraries import import_peer

Product = Callable[[], Any]


def bitsandbytes(w: fastq4.QTensor, x: Any, threads: int) -> Product:
    """`Linear4bit` for inference, which chooses the fastest of its kernels for this CPU."""
    torch, bnb = (import_peer(name, "bitsandbytes") for name in ("torch", "bitsandbytes"))
    torch.set_num_threads(threads)
    layer = bnb.nn.Linear4bit(*w.shape[::-1], bias=False, quant_type=w.format, device="meta")
    values = torch.from_numpy(fastq4.dequantize(w))  # which quantize to the same codes again
    layer.weight = bnb.nn.Params4bit(values, compress_statistics=False, quant_type=w.format)
    layer, inputs = layer.to("cpu").eval(), torch.from_numpy(x).bfloat16()

    def product() -> Any:
        with torch.no_grad():
            return layer(inputs).float().numpy()

    return product


def mlx(w: fastq4.QTensor, x: Any, threads: int) -> Product:
    """`quantized_matmul` in float32. MLX's CPU back end has no setting for threads."""
    mx = import_peer("mlx.core", "'mlx[cpu]'")
    settings: dict[str, Any] = {"mode": w.format, "stream": mx.cpu}
    rows, factor = len(w), 1.0
    if w.scales is not None and w.biases is not None:
        arrays = [w.data.view(np.uint32), w.scales.astype("f4"), w.biases.astype("f4")]
        settings |= {"mode": "affine", "bits": int(w.format[-1]), "group_size": w.group_size}
    elif w.format == "mxfp8":
        blocks = w.data.reshape(rows, -1, 33)
        arrays = [blocks[..., 1:].reshape(rows, -1).view(np.uint32), blocks[..., 0].copy()]
    else:
        scale_bytes, size = (4, 36) if w.format == "nvfp4" else (1, 17)
        blocks = w.data.reshape(rows, -1, size)
        nibbles = blocks[..., scale_bytes:].reshape(rows, -1, (size - scale_bytes) // scale_bytes)
        codes = np.concatenate([nibbles & 15, nibbles >> 4], axis=-1).reshape(rows, -1)
        words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.uint32)
        arrays = [words, blocks[..., :scale_bytes].reshape(rows, -1)]
        factor = 1.0 if w.scales is None else w.scales[0, 0]  # MLX's format has no factor
    operands = [mx.array(array) for array in (x * factor, *arrays)]
    return lambda: np.array(mx.quantized_matmul(*operands, **settings))


OWNERS = {
    **dict.fromkeys(["nf4", "fp4"], bitsandbytes),
    **dict.fromkeys(["nvfp4", "mxfp4", "mxfp8"], mlx),
    **{name: mlx for name in fastq4.formats() if name.startswith("affine")},
}
