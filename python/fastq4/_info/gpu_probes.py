"""For each variant of each GPU kernel, a small computation that launches it.

A probe runs on the current back end, and returns its results, to be compared with the CPU's.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._backends.gpu.device import Device
from .._backends.gpu.shaders import MAX_TILED_DIM, KernelVariant, Shaders, Variant
from .._backends.gpu.split_rows import HEADER_IS_LAST
from .._backends.gpu.tuning import Tuning
from .._compiler.compile import compile
from .._core import _fastq4
from .._core.arrays import Floats, aligned_empty
from .._core.formats import BY_CODE, Format, Scaling
from .._core.primitives import F16, F32, Q8_HEAD
from .._core.settings import current, options
from .._ops.attention import causal_attention
from .._ops.call import begin
from .._ops.elementwise import add, geglu, multiply, rms_norm, rope, scale
from .._ops.kv_cache import KVCache
from .._ops.products import q4_matvec, q4_vecmat
from .._ops.quantize import dequantize, quantize_q8, round_to_nearest
from .._ops.rows import concatenate, softmax, top_k, weighted_sum
from .._tensor.columns import make_columns
from .._tensor.matrix import standard_matrix
from .._tensor.qtensor import QTensor, wrap

Probe = Callable[[], list[Any]]

# Every kernel's loop over a row takes more than one turn, and its last tile is not full.
_ROWS, _COLS = 136, 1280

_matvec = functools.partial(q4_matvec, precision="float32")


def _normal(*shape: int) -> Floats:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


# ---- Kernels that read weights ----


@functools.lru_cache(maxsize=1)
def _random_weights(format: Format) -> QTensor:
    values = _normal(_ROWS, _COLS)
    if format.name == "f64":
        return wrap(standard_matrix(format, _COLS, values.astype("f8").view("u1")), values.shape)
    if format.has_encoder:
        return round_to_nearest(values, format.name)
    # Random bytes are valid blocks, but only some have a moderate scale.
    blocks = np.random.default_rng(0).integers(256, size=(4096, format.block_bytes), dtype="u1")
    w = QTensor.from_buffer(blocks, format.name, (len(blocks), format.block_weights))
    largest = np.abs(dequantize(w, backend="cpu")).max(axis=1)
    usable = blocks[(largest > 1) & (largest < 30)]
    data = np.resize(usable, (_ROWS, format.row_bytes(_COLS)))
    return QTensor.from_buffer(data, format.name, values.shape)


def _weights(variant: Variant) -> QTensor:
    """Weights whose rows are padded so that their stride has exactly the variant's alignment."""
    matrix = _random_weights(BY_CODE[variant.format])._matrix
    stride = -(-matrix.row_bytes // 16) * 16 + variant.alignment % 16
    data = aligned_empty((_ROWS, stride), np.dtype("u1"))
    data[:, : matrix.row_bytes] = matrix.data
    return wrap(matrix._replace(data=data, row_bytes=stride), (_ROWS, _COLS))


def _on_activations(
    function: Callable[[Floats], list[Any]], variant: Variant, *shape: int
) -> Probe:
    """Compiles `function`, so that its steps fuse, and aligns its input as the variant needs."""
    skipped = 0 if variant.loads_vec4 else 1
    program = compile(lambda flat: function(flat[skipped:].reshape(shape)))
    return functools.partial(program, _normal(skipped + math.prod(shape)))


def _matvec_probe(variant: Variant, vectors: int) -> Probe:
    w, half = _weights(variant), _ROWS // 2
    stack, bias = wrap(w._matrix, (2, half, _COLS)), _normal(half)
    ids, firsts = np.arange(vectors)[:, None] % 3 % 2, np.zeros((vectors, 1), np.int64)

    def products(x: Floats) -> list[Any]:
        """Each way in which a product may be fused, also with experts."""
        gated = geglu(_matvec(w[:9], x), _matvec(w[9:18], x), "silu")
        others = _matvec(stack[0], x) + bias, _matvec(w[-5:], x), _matvec(w[-9:-5], x)
        gate, up = (_matvec(each, x[:, None], experts=firsts) for each in (stack[:1], stack[1:]))
        return [gated, *others, _matvec(stack, x[:, None], experts=ids), geglu(gate, up, "silu")]

    return _on_activations(products, variant, vectors, _COLS)


def _half_tiles_probe(variant: Variant, vectors: int) -> Probe:
    w, x = _weights(variant), _normal(vectors, _COLS)

    def products() -> list[Any]:
        """The second is beyond the range of a float16."""
        precision = "float32" if current().backend == "cpu" else "fastest"
        return [q4_matvec(w, x * factor, precision=precision) for factor in (1, 1e6)]

    return products


def _vecmat_probe(variant: Variant, vectors: int) -> Probe:
    w = _weights(variant)
    return _on_activations(lambda a: [q4_vecmat(a, w)], variant, vectors, _ROWS)


def _dequantize_probe(variant: Variant) -> Probe:
    w = _weights(variant)
    return lambda: [dequantize(w[:2]), dequantize(w, [_ROWS - 1, 3])]


def _tiled_batch(tuning: Tuning) -> int:
    return 3 + max(tuning.max_small_batch, tuning.min_tiled_expert_tokens, tuning.tile_vectors)


_WEIGHT_PROBES: dict[str, Callable[[Variant, Tuning], Probe]] = {
    "matvec": lambda variant, _: _matvec_probe(variant, 1),
    "matvec_batch": lambda variant, _: _matvec_probe(variant, 7),
    "matvec_tiled": lambda variant, tuning: _matvec_probe(variant, _tiled_batch(tuning)),
    "vecmat": lambda variant, _: _vecmat_probe(variant, 2),
    "vecmat_tiled": lambda variant, tuning: _vecmat_probe(variant, _tiled_batch(tuning)),
    "dequantize": lambda variant, _: _dequantize_probe(variant),
}


# ---- Attention ----

_ATTENTION_SIZES = {"attention": (2, 300), "merge_attention": (1, 600), "attention_tiled": (35, 80)}


_CACHE_TYPES = {F32: "float32", F16: "float16", Q8_HEAD: "q8_0"}


def _attention_variants(dim: int) -> Iterator[Variant]:
    for kv_type, loads_vec4 in itertools.product(_CACHE_TYPES, (True, False)):
        yield Variant(loads_vec4=loads_vec4 or kv_type == Q8_HEAD, dim=dim, kv_type=kv_type)


def _attention_probe(variants: Iterable[Variant], queries: int, keys: int) -> Probe:
    def attend(variant: Variant) -> Floats:
        dim = variant.dim if variant.loads_vec4 else variant.dim - 2
        cache = KVCache(keys, 1, dim, _CACHE_TYPES[variant.kv_type])
        with options(backend="cpu"):
            k, v = cache.append(*_normal(2, keys, 1, dim))
        return causal_attention(_normal(queries, 3, dim), k, v, window=keys - 5)

    return lambda: [attend(variant) for variant in variants]


# ---- Other kernels. Each probe takes an array of shape (3, 4, 320). ----


def _append(x: Floats) -> list[Any]:
    return [
        rows for dtype in ("float16", "float32") for rows in KVCache(3, 4, 320, dtype).append(x, -x)
    ]


def _with_reversed_columns(x: Floats) -> list[Any]:
    w = round_to_nearest(x[0], "f32")
    order = np.arange(x.shape[-1])[::-1]
    return [_matvec(wrap(w._matrix, w.shape, False, make_columns(len(order), order, None)), x)]


def _quantized(x: Floats) -> list[Any]:
    values, scales = quantize_q8(x)
    return [values, scales]


def _append_q8(x: Floats) -> list[Any]:
    k, v = KVCache(3, 4, 320, "q8_0").append(x, -x)
    return [causal_attention(x / 8, k, v, backend="cpu")]


def _norms(x: Floats) -> list[Any]:
    """Short rows and long ones, alone and fused with a sum."""

    def fused(x: Floats) -> list[Any]:
        total = rms_norm(x) + x[0]
        return [total, rms_norm(total, x[1])]

    shapes = x.reshape(-1, 320), x.reshape(2, -1)
    return [y for rows in shapes for y in (rms_norm(rows, rows[0]), *compile(fused)(rows))]


def _decoding_step(x: Floats) -> list[Any]:
    """The steps before attention as one program, for the kernel that fuses them."""

    def step(q: Floats, k: Floats, v: Floats, cache: KVCache) -> Floats:
        q, k = (rope(rms_norm(h + v[0], v[0, 0]), cache.position + 9) for h in (q, k))
        return causal_attention(q, *cache.append(k, v))

    q, k, v = x.reshape(3, 2, 10, 64)
    return [compile(step)(q, k, v, KVCache(4, 10, 64, dtype)) for dtype in ("float32", "float16")]


_OTHER_PROBES: dict[str, Callable[[Floats], list[Any]]] = {
    "append_q8": _append_q8,
    "combine": lambda x: [add(x, x[0]), multiply(x[:, :1], x)],
    "concatenate": lambda x: [concatenate([x, x[..., :7]])],
    "copy": _append,
    "dequantize_q8": lambda x: [q4_matvec(x[0], quantize_q8(x[1, 0], backend="cpu"))],
    "gather_columns": _with_reversed_columns,
    "geglu": lambda x: [geglu(40 * x[0], x[1], name) for name in ("silu", "gelu_tanh", "relu2")],
    "prepare_heads": _decoding_step,
    "quantize_q8": _quantized,
    "rms_norm": _norms,
    "rope": lambda x: [rope(x, 100_000), rope(x, [5, 0, 9], style="interleaved")],
    "scale": lambda x: [scale(x, 1.5)],
    "softmax": lambda x: [softmax(x, scale=3)],
    "sort_slots": lambda x: [_matvec(x, x[0, :, None], experts=[[2, 0], [0, 1], [2, 1], [0, 2]])],
    "sum_parts": lambda x: [q4_vecmat(x[0, 0], x.reshape(320, 12))],
    "top_k": lambda x: list(top_k(x, 5)),
    "weighted_sum": lambda x: [weighted_sum(begin("gpu-check", None), x[..., 0].copy(), x)],
}


def probe_for(shaders: Shaders, kernel: str, variant: Variant) -> Probe:
    """A test fails until a new kernel has its own probe."""
    if variant.has_half_tiles:
        return _half_tiles_probe(variant, _tiled_batch(shaders.tuning))
    if kernel in _WEIGHT_PROBES:
        return _WEIGHT_PROBES[kernel](variant, shaders.tuning)
    if kernel in _ATTENTION_SIZES:
        kinds = _attention_variants(variant.dim)  # one pipeline may serve several
        served = {each for each in kinds if shaders.key(kernel, each) == (kernel, variant)}
        return _attention_probe(served, *_ATTENTION_SIZES[kernel])
    return functools.partial(_OTHER_PROBES.get(kernel, _decoding_step), _normal(3, 4, 320))


def _candidates(splits_rows: bool) -> Iterator[KernelVariant]:
    yield from ((kernel, Variant()) for kernel in _OTHER_PROBES)
    yield "rms_norm", Variant(has_short_rows=True)
    for format in BY_CODE:
        is_split = splits_rows and format.name in HEADER_IS_LAST
        natural = math.gcd(16, 0 if format.scaling is Scaling.NONE else format.block_bytes)
        alignments = [n for n in (16, 8, 4, 2, 1) if n == natural or (n < natural and not is_split)]
        for alignment, kernel, loads_vec4 in itertools.product(
            alignments, _WEIGHT_PROBES, (True, False)
        ):
            loads_vec4 &= kernel not in ("vecmat", "dequantize")
            variant = Variant(format.code, alignment, loads_vec4, is_split=is_split)
            yield kernel, variant
            yield kernel, variant._replace(has_half_tiles=kernel == "matvec_tiled")
    for dim in range(32, _fastq4.MAX_HEAD_DIM + 1, 32):
        yield "merge_attention", Variant(dim=dim)
        kernels = ("attention", "attention_tiled") if dim <= MAX_TILED_DIM else ("attention",)
        yield from itertools.product(kernels, _attention_variants(dim))


def all_variants(device: Device) -> list[KernelVariant]:
    """Every variant that a call can launch on this device, if the device supports its kernel."""
    keys = (device.shaders.key(*each) for each in _candidates(device.splits_rows))
    return list(dict.fromkeys(keys))
