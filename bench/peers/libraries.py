"""Other libraries' kernels, given the same weights and inputs as a case's call.

A peer is a function that returns a workload to time and its result to check. If its library is
missing, it raises ImportError with the command that installs it.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from fastq4.testing._case import BoundCall
from harness.timing import PEER_PAUSE, Workload, in_sequence
from peers import ggml

Peer = Callable[[BoundCall, int, int], tuple[Workload, Any]]  # (call, copies, threads)


def import_peer(name: str, packages: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"pip install {packages}") from None


def _codes_and_scales(w: fastq4.QTensor) -> tuple[Any, Any]:
    """Splits Q4_0 into codes from 0 to 15, (rows, blocks, 32), and scales, (rows, blocks)."""
    blocks = w.data.reshape(w.shape[0], -1, 18)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    return codes, blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32)


def _ggml(call: BoundCall, copies: int, threads: int, repack: bool) -> tuple[Workload, Any]:
    w, x = call.args
    if repack and not ggml.can_repack(w.format):
        raise ImportError("this build of ggml does not repack Q4_0")
    product = ggml.Product(w, x, copies=copies, threads=threads, repack=repack)
    return Workload(product.run, copies, PEER_PAUSE), product.result()


def _onnx_runtime(call: BoundCall, copies: int, threads: int) -> tuple[Workload, Any]:
    onnx, runtime = (import_peer(name, "onnx onnxruntime") for name in ("onnx", "onnxruntime"))
    w, x = call.args
    rows, cols = w.shape
    codes, scales = _codes_and_scales(w)
    nibbles = codes[..., 0::2] | codes[..., 1::2] << 4
    helper, floats = onnx.helper, onnx.TensorProto.FLOAT
    # Accuracy level 4 rounds the activations to int8, as fastq4 does.
    settings = {"K": cols, "N": rows, "bits": 4, "block_size": 32, "accuracy_level": 4}
    nodes, constants, outputs = [], [], []
    for i in range(copies):
        # Each copy's rows are in another order, so that the runtime cannot merge them.
        constants += [
            onnx.numpy_helper.from_array(np.roll(nibbles, i, axis=0), f"w{i}"),
            onnx.numpy_helper.from_array(np.roll(scales, i, axis=0).reshape(-1), f"s{i}"),
        ]
        inputs = ["x", f"w{i}", f"s{i}"]
        nodes.append(
            helper.make_node("MatMulNBits", inputs, [f"y{i}"], domain="com.microsoft", **settings)
        )
        outputs.append(helper.make_tensor_value_info(f"y{i}", floats, (len(x), rows)))
    x_info = helper.make_tensor_value_info("x", floats, x.shape)
    graph = helper.make_graph(nodes, "products", [x_info], outputs, constants)
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    run = functools.partial(session.run, None, {"x": x})
    return Workload(run, copies, 2 * PEER_PAUSE), run()[0]


def _torch(threads: int) -> Any:
    torch = import_peer("torch", "torch")
    torch.set_num_threads(threads)
    return torch


def _torch_int4(call: BoundCall, copies: int, threads: int) -> tuple[Workload, Any]:
    """Uses bfloat16 activations and scales, because the kernel is vectorized for no other type."""
    torch, (w, x) = _torch(threads), call.args
    if not hasattr(torch.ops.aten, "_weight_int4pack_mm_for_cpu"):
        raise ImportError('pip install "torch>=2.6"')
    codes, scales = _codes_and_scales(w)
    int32_codes = torch.from_numpy(codes.reshape(w.shape).astype(np.int32))
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(int32_codes, 2)
    scales_and_zeros = (
        torch.from_numpy(np.stack([scales.T, 0 * scales.T], axis=-1)).bfloat16().contiguous()
    )
    inputs, product = torch.from_numpy(x).bfloat16(), torch.ops.aten._weight_int4pack_mm_for_cpu
    calls = [
        functools.partial(product, inputs, packed.clone(), 32, scales_and_zeros.clone())
        for _ in range(copies)
    ]
    return in_sequence(calls, PEER_PAUSE), calls[0]().float().numpy()


def _torch_attention(call: BoundCall, copies: int, threads: int) -> tuple[Workload, Any]:
    """Uses PyTorch's own layout and float32, its fastest type on a CPU, for any cache dtype."""
    torch = _torch(threads)
    q, k, v = (torch.from_numpy(a).float().transpose(0, 1).contiguous()[None] for a in call.args)
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=q.shape[2] > 1, enable_gqa=True
    )
    calls = [functools.partial(attend, q, k.clone(), v.clone()) for _ in range(copies)]
    return in_sequence(calls, PEER_PAUSE), calls[0]()[0].transpose(0, 1).numpy()


def _mlx_workload(mx: Any, calls: list[Any]) -> Workload:
    """Waits for each result, as a fastq4 call does. MLX would otherwise compute nothing."""
    return in_sequence([functools.partial(lambda call: mx.eval(call()), call) for call in calls])


def _mlx_products(mx: Any, w: fastq4.QTensor, x: Any, copies: int) -> list[Any]:
    """Q4_0 equals MLX's affine format with groups of 32 and a bias of -8 times the scale."""
    codes, scales = _codes_and_scales(w)
    words = (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(len(w), -1).view(np.uint32)
    arrays = words, scales.astype(np.float16), (-8 * scales).astype(np.float16)
    product = functools.partial(
        mx.quantized_matmul, mx.array(x.astype(np.float16)), group_size=32, bits=4
    )
    return [functools.partial(product, *map(mx.array, arrays)) for _ in range(copies)]


def _mlx_product(call: BoundCall, copies: int, threads: int) -> tuple[Workload, Any]:
    mx, (w, x) = import_peer("mlx.core", "mlx"), call.args
    calls = _mlx_products(mx, w, x, copies)
    return _mlx_workload(mx, calls), np.array(calls[0]()).astype(np.float32)


def mlx_products_at_once(w: fastq4.QTensor, x: Any, copies: int) -> tuple[Workload, Any]:
    """Waits only once, for the products of all the copies."""
    mx = import_peer("mlx.core", "mlx")
    calls = _mlx_products(mx, w, x, copies)
    workload = Workload(lambda: mx.eval([call() for call in calls]), copies)
    return workload, np.array(calls[0]()).astype(np.float32)


def _mlx_attention(call: BoundCall, copies: int, threads: int) -> tuple[Workload, Any]:
    mx, dtype = import_peer("mlx.core", "mlx"), call.args[1].dtype
    q, k, v = (np.ascontiguousarray(a.swapaxes(0, 1)[None], dtype) for a in call.args)
    attend = functools.partial(
        mx.fast.scaled_dot_product_attention, mx.array(q), scale=q.shape[-1] ** -0.5, mask="causal"
    )
    calls = [functools.partial(attend, mx.array(k), mx.array(v)) for _ in range(copies)]
    return _mlx_workload(mx, calls), np.array(calls[0]())[0].swapaxes(0, 1).astype(np.float32)


METAL_PEERS: dict[str, dict[str, Peer]] = {
    "q4_matvec": {"MLX": _mlx_product},
    "causal_attention": {"MLX": _mlx_attention},
}
CPU_PEERS: dict[str, dict[str, Peer]] = {
    "q4_matvec": {
        "ggml in place": functools.partial(_ggml, repack=False),
        "ggml repacked": functools.partial(_ggml, repack=True),
        "ONNX Runtime int8": _onnx_runtime,
        "PyTorch int4": _torch_int4,
    },
    "causal_attention": {"PyTorch SDPA": _torch_attention},
}
