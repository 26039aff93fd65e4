"""Builds each operation's arguments from a case's size, and counts its multiply-adds."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4

from ._case import Arguments, Builder, Inputs


def _batch(batch: int | None) -> tuple[int, ...]:
    return () if batch is None else (batch,)


def _matvec(
    make: Inputs, rows: int, cols: int, batch: int | None = None, **options: Any
) -> Arguments:
    cols = make.columns(cols)
    x: Any = make.activations(*_batch(batch), cols)
    if options.pop("q8", False):
        x = fastq4.quantize_q8(x)
    return (make.weights(rows, cols), x), options


def _experts(
    make: Inputs,
    rows: int,
    cols: int,
    experts: int,
    tokens: int,
    k: int,
    shared: bool,
    **options: Any,
) -> Arguments:
    cols = make.columns(cols)
    ids = np.argsort(make.normal(tokens, experts))[:, :k]
    x = make.activations(tokens, 1 if shared else k, cols)
    return (make.weights(experts, rows, cols), x), {"experts": ids, **options}


def _pair(
    make: Inputs, rows: int, cols: int, batch: int | None = None, **options: Any
) -> Arguments:
    (w, x), _ = _matvec(make, rows, cols, batch)
    return (w, make.weights(*w.shape), x), options


def _vecmat(
    make: Inputs, rows: int, cols: int, batch: int | None = None, zeros: float = 0
) -> Arguments:
    a = make.activations(*_batch(batch), rows)
    a[..., make.rng.random(rows) < zeros] = 0
    return (a, make.weights(rows, make.columns(cols), summed=0)), {}


def _matmul(make: Inputs, m: int, k: int, n: int) -> Arguments:
    return (make.activations(m, k), make.dense(k, n, summed=0)), {}


def _matmul_transb(make: Inputs, m: int, k: int, n: int) -> Arguments:
    return (make.activations(m, k), make.dense(n, k)), {}


def _dequantize(make: Inputs, rows: int, cols: int, picks: int = 0, **options: Any) -> Arguments:
    ids = make.rng.integers(rows, size=picks) if picks else None
    return (make.weights(rows, make.columns(cols)), ids), options


def _one_array(make: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return (make.activations(*shape),), options


def _two_arrays(
    make: Inputs, shape: tuple[int, ...], other: tuple[int, ...] | None = None, **options: Any
) -> Arguments:
    return (
        make.activations(*shape),
        make.activations(*(shape if other is None else other)),
    ), options


def _concatenate(make: Inputs, shapes: tuple[tuple[int, ...], ...], **options: Any) -> Arguments:
    return ([make.activations(*shape) for shape in shapes],), options


def _rms_norm(make: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    return (make.activations(*shape), make.norm(shape[-1])), options


def _rope(make: Inputs, shape: tuple[int, ...], factors: bool = False, **options: Any) -> Arguments:
    return (make.activations(*shape),), options | (
        {"freq_factors": make.norm(shape[-1] // 2)} if factors else {}
    )


def _attention(
    make: Inputs,
    queries: int,
    keys: int,
    heads: tuple[int, int],
    dim: int,
    kv: str = "float32",
    sinks: bool = False,
    **options: Any,
) -> Arguments:
    k, v = (make.normal(keys, heads[1], dim).astype(kv) for _ in range(2))
    if sinks:  # about as large as all the keys' weights together
        options["sinks"] = make.normal(heads[0]) + math.log(keys)
    return (make.activations(queries, heads[0], dim), k, v), options


def _ffn(
    make: Inputs, layers: int, hidden: int, inner: int, batch: int | None = None, **options: Any
) -> Arguments:
    hidden, inner = make.columns(hidden), make.columns(inner)

    def layer() -> tuple[Any, ...]:
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        return (*(make.weights(*shape) for shape in shapes), make.norm(hidden))

    if layers > 4:  # copying is much faster than quantizing, and gives the same memory traffic
        first = layer()
        stack = [first, *(copy.deepcopy(first) for _ in range(layers - 1))]
    else:
        stack = [layer() for _ in range(layers)]
    return (stack, make.activations(*_batch(batch), hidden)), options


def _make_experts(
    make: Inputs, hidden: int, inner: int, count: int, biases: bool = False, **settings: Any
) -> fastq4.Experts:
    lengths = {
        "gate_bias": (inner,),
        "up_bias": (inner,),
        "down_bias": (hidden,),
        "router_bias": (),
    }
    if biases:
        settings |= {name: make.normal(count, *length) for name, length in lengths.items()}
    return fastq4.Experts(
        router=make.dense(count, hidden),
        gate=make.weights(count, inner, hidden),
        up=make.weights(count, inner, hidden),
        down=make.weights(count, hidden, inner),
        **settings,
    )


def _moe_ffn(
    make: Inputs,
    hidden: int,
    inner: int,
    batch: int | None = None,
    precision: str = "fast",
    **settings: Any,
) -> Arguments:
    hidden, inner = make.columns(hidden), make.columns(inner)
    experts = _make_experts(make, hidden, inner, **settings)
    return (experts, make.activations(*_batch(batch), hidden)), {"precision": precision}


def _layer(
    make: Inputs,
    seq: int,
    hidden: int,
    inner: int,
    heads: tuple[int, int],
    dim: int,
    dense_attention: bool = False,
    extras: tuple[str, ...] = (),
    precision: str = "fast",
    mixture: dict[str, Any] | None = None,
    **settings: Any,
) -> Arguments:
    hidden, inner = make.columns(hidden), make.columns(inner)
    dim = dim if dense_attention else make.columns(heads[0] * dim) // heads[0]
    q_width, kv_width = heads[0] * dim, heads[1] * dim
    attention: Callable[..., Any] = make.dense if dense_attention else make.weights
    lengths = {"q_bias": q_width, "k_bias": kv_width, "v_bias": kv_width, "attn_sub_norm": q_width}
    lengths |= {"q_norm": dim, "k_norm": dim, "ffn_sub_norm": inner, "rope_factors": dim // 2}
    lengths["attn_sinks"] = heads[0]
    vectors: dict[str, Any] = {
        name: make.norm(lengths.get(name, hidden)) for name in ("attn_norm", "ffn_norm", *extras)
    }
    weights = {
        "q": attention(q_width, hidden),
        "k": attention(kv_width, hidden),
        "v": attention(kv_width, hidden),
        "o": attention(hidden, q_width),
    }
    if mixture:
        weights["experts"] = _make_experts(make, hidden, inner, **mixture)
    else:
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        weights |= {name: make.weights(*shape) for name, shape in shapes.items()}
    layer = fastq4.Layer(heads=heads[0], kv_heads=heads[1], **(weights | vectors | settings))
    return (layer, make.activations(seq, hidden)), {"precision": precision}


_BUILDERS: dict[str, Builder] = {
    "q4_matvec": _matvec,
    "q4_matvec_pair": _pair,
    "q4_vecmat": _vecmat,
    "dequantize": _dequantize,
    "multi_layer_ffn": _ffn,
    "moe_ffn": _moe_ffn,
    "full_layer": _layer,
    "matmul": _matmul,
    "matmul_transb": _matmul_transb,
    "quantize_q8": _one_array,
    "geglu": _two_arrays,
    "add": _two_arrays,
    "multiply": _two_arrays,
    "scale": _one_array,
    "rms_norm": _rms_norm,
    "softmax": _one_array,
    "top_k": _one_array,
    "concatenate": _concatenate,
    "rope": _rope,
    "causal_attention": _attention,
}


def builder(operation: str, size: dict[str, Any]) -> Builder:
    return _experts if "experts" in size else _BUILDERS[operation]


def multiply_adds(operation: str, size: dict[str, Any]) -> int:
    batch = size.get("batch") or 1
    if operation.startswith("q4_"):
        products = size.get("k", 1) * size.get("tokens", 1) * (1 + operation.endswith("pair"))
        return int(size["rows"] * size["cols"] * batch * products * (1 - size.get("zeros", 0)))
    if operation.startswith("matmul"):
        return int(size["m"] * size["k"] * size["n"])
    if operation == "multi_layer_ffn":
        return int(3 * size["layers"] * size["hidden"] * size["inner"] * batch)
    if operation == "moe_ffn":
        return int((3 * size["top_k"] * size["inner"] + size["count"]) * size["hidden"] * batch)
    if operation == "full_layer":
        widths = 2 * sum(size["heads"]) * size["dim"] + 3 * size["inner"]
        return int(size["seq"] * size["hidden"] * widths)
    if operation == "causal_attention":
        mean_keys = size["keys"] - (size["queries"] - 1) / 2
        return int(2 * size["queries"] * mean_keys * size["heads"][0] * size["dim"])
    return 0
