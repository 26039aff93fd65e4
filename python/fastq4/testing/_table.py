"""The table of cases: small, irregular sizes for the tests, and models' sizes for benchmarks."""

import math
from collections.abc import Iterator
from typing import Any

from .._core.checks import choice
from ._builders import builder, multiply_adds
from ._case import Case

HIDDEN, INNER = 2560, 10240
# A composite operation rounds its own intermediate values to int8. A value near a tie can round
# one way in float32 and the other way in the float64 reference, which costs about one int8 step.
_INT8_STEP_TOLERANCE = 0.03


def _case(operation: str, label: str = "", *, format: str = "q4_0", **size: Any) -> Case:
    is_composite = operation in ("multi_layer_ffn", "moe_ffn", "full_layer")
    has_weights = is_composite or operation.startswith(("q4_", "dequantize"))
    tolerance = Case.tolerance
    if is_composite and size.get("precision") != "float32":
        tolerance = _INT8_STEP_TOLERANCE * math.sqrt(size.get("layers", 1))
    return Case(
        operation,
        size,
        builder(operation, size),
        label,
        multiply_adds(operation, size),
        format if has_weights else None,
        tolerance=0 if operation == "quantize_q8" else tolerance,
    )


def _test_cases() -> Iterator[Case]:
    size: dict[str, Any]
    dims: tuple[int, ...]
    for precision in ("fast", "float32"):
        options: dict[str, Any] = {"precision": precision}
        for rows, cols, batch in (
            (1, 32, None), (7, 95, 3), (33, 96, None), (33, 160, 0), (16, 2081, 1), (49, 1100, 2),
            (33, 96, 5), (17, 64, 7), (200, 288, 8), (48, 64, 11), (33, 1120, 14), (1100, 64, 6),
            (85, 96, 129), (1111, 544, None), (0, 64, 3), (5, 0, 3),
        ):  # fmt: skip
            yield _case("q4_matvec", rows=rows, cols=cols, batch=batch, **options)
        for rows, tokens, shared in ((7, 1, True), (33, 9, False), (24, 300, True)):
            size = {"experts": 4, "tokens": tokens, "k": 2, "shared": shared}
            yield _case("q4_matvec", rows=rows, cols=96, **size, **options)
        yield _case("q4_matvec_pair", rows=33, cols=96, batch=5, **options)
        for batch, activation in ((None, "silu"), (19, "gelu_tanh")):
            size = {"layers": 2, "hidden": 64, "inner": 160, "batch": batch}
            yield _case(
                "multi_layer_ffn", **size, activation=activation, residual=not batch, **options
            )
        shape: dict[str, Any] = {"hidden": 96, "inner": 160, "heads": (4, 2), "dim": 32}
        yield _case("full_layer", seq=1, **shape, **options)
        yield _case(
            "full_layer",
            f"with every option, {precision}",
            seq=19,
            extras=(
                "q_bias", "k_bias", "v_bias", "o_bias", "q_norm", "k_norm", "attn_sub_norm",
                "post_attn_norm", "ffn_sub_norm", "post_ffn_norm", "rope_factors",
            ),
            eps=0.01, activation="relu2", attn_scale=0.3, window=7, rope_base=500.0,
            rope_style="interleaved", **shape, **options,
        )  # fmt: skip
    yield _case("q4_matvec", rows=33, cols=96, batch=5, q8=True)
    yield from _routing_cases()

    for rows, cols, batch, zeros in (
        (1, 32, None, 0), (7, 95, None, 0), (1033, 545, None, 0.8), (33, 96, 0, 0), (33, 289, 2, 0),
        (600, 300, 5, 0.5), (300, 96, 13, 0), (0, 64, 3, 0), (9, 64, 3, 1),
        (140, 290, 133, 0.1), (1300, 1100, 3, 0.1),
    ):  # fmt: skip
        yield _case("q4_vecmat", rows=rows, cols=cols, batch=batch, zeros=zeros)
    yield _case("dequantize", rows=33, cols=97)
    yield _case("dequantize", rows=33, cols=289, picks=5, scale=-1.5)
    for operation in ("matmul", "matmul_transb"):
        for m, k, n in (
            (1, 1, 1), (1, 530, 77), (3, 7, 33), (6, 1030, 301), (12, 65, 9), (70, 40, 50),
        ):  # fmt: skip
            yield _case(operation, m=m, k=k, n=n)

    for dims in ((0,), (1,), (7,), (3, 33), (9, 4099)):
        for activation in ("silu", "gelu_tanh", "relu2", "clamped_swiglu"):
            yield _case("geglu", shape=dims, activation=activation)
        yield _case("scale", shape=dims, factor=-0.3)
    for dims in ((0, 32), (32,), (5, 96), (129, 1056)):
        yield _case("quantize_q8", shape=dims)
    for operation in ("add", "multiply"):
        for dims, other in (
            ((7,), None), ((129, 1031), (1031,)), ((33,), (3, 33)), ((5, 1), (1, 9)), ((4, 9), ()),
            ((2, 3, 9), (3, 1)), ((2, 3, 9), (2, 1, 9)), ((0, 5), (5,)), ((), ()),
        ):  # fmt: skip
            yield _case(operation, shape=dims, other=other)
    for dims in ((1,), (3, 33), (0, 8), (2, 40, 1031)):
        yield _case("rms_norm", shape=dims, eps=0.01)
    for style in ("half", "interleaved"):
        yield _case("rope", shape=(3, 2), style=style)
        yield _case("rope", shape=(70, 5, 70), position=1_000_000, base=5e5, style=style)
        yield _case("rope", shape=(3, 2, 320), position=(9, 0, 4000), factors=True, style=style)
    for kv in ("float32", "float16"):
        for queries, keys, heads, dim, window in (
            (1, 1, (1, 1), 1, None), (1, 700, (8, 2), 64, None), (1, 1300, (40, 1), 7, 300),
            (6, 6, (8, 4), 320, None), (3, 258, (3, 3), 128, None), (0, 5, (2, 1), 8, None),
            (130, 130, (2, 2), 64, None), (37, 300, (6, 2), 33, 100), (50, 50, (2, 1), 512, 1),
            (2, 600, (66, 2), 16, None), (1, 1100, (66, 22), 16, None),
        ):  # fmt: skip
            size = {"queries": queries, "keys": keys, "heads": heads, "dim": dim}
            yield _case("causal_attention", **size, kv=kv, window=window)
    for queries, keys in ((2, 9), (1, 700), (37, 150)):
        yield _case(
            "causal_attention", queries=queries, keys=keys, heads=(6, 2), dim=32, sinks=True
        )


def _routing_cases() -> Iterator[Case]:
    size: dict[str, Any] = {"hidden": 64, "inner": 32, "count": 5}
    yield _case("moe_ffn", **size, top_k=2)
    yield _case(
        "moe_ffn", **size, batch=21, top_k=3, normalize=False, biases=True,
        activation="clamped_swiglu", precision="float32",
    )  # fmt: skip
    yield _case(
        "full_layer", "with experts and partial RoPE", seq=5, hidden=64, inner=32, heads=(2, 1),
        dim=32, mixture={"count": 3, "top_k": 2}, rope_dim=24, rope_amplitude=1.2,
        temperature_scale=0.5, temperature_length=2, extras=("attn_sinks",), precision="float32",
    )  # fmt: skip
    for dims, factor in (((1,), 1.0), ((0, 5), 1.0), ((3, 33), -2.0), ((2, 9, 1031), 8.0)):
        yield _case("softmax", shape=dims, scale=factor)
    for dims, k in (((1,), 1), ((70, 128), 8), ((2, 3, 129), 129), ((3, 1031), 300), ((700,), 5)):
        yield _case("top_k", shape=dims, k=k)
    yield _case("concatenate", shapes=((7,),))
    yield _case("concatenate", shapes=((129, 300), (129, 0), (129, 1), (129, 33)))
    yield _case("concatenate", shapes=((2, 1, 9), (2, 4, 9)), axis=1)
    yield _case("concatenate", "19 arrays", shapes=tuple((3, cols) for cols in range(19)))


def _main_cases() -> Iterator[Case]:
    yield _case("matmul", "6 x 2560 x 2560", m=6, k=HIDDEN, n=HIDDEN)
    yield _case("matmul_transb", "6 x 2560 x 10240", m=6, k=HIDDEN, n=INNER)
    yield _case("q4_matvec", "10240 x 2560", rows=INNER, cols=HIDDEN)
    for batch in (6, 128):
        yield _case(
            "q4_matvec", f"10240 x 2560, {batch} vectors", rows=INNER, cols=HIDDEN, batch=batch
        )
    yield _case("q4_matvec", "2560 x 10240, float32", rows=HIDDEN, cols=INNER, precision="float32")
    yield _case("q4_vecmat", "10240 x 2560", rows=INNER, cols=HIDDEN)
    yield _case("q4_vecmat", "10240 x 2560, 80% zeros", rows=INNER, cols=HIDDEN, zeros=0.8)
    yield _case("q4_vecmat", "10240 x 2560, 128 vectors", rows=INNER, cols=HIDDEN, batch=128)
    yield _case("geglu", "10240", shape=(INNER,), activation="gelu_tanh")
    yield _case("quantize_q8", "2560", shape=(HIDDEN,))
    attention: dict[str, Any] = {"heads": (8, 4), "dim": 320}
    for seq in (1, 6):
        yield _case("causal_attention", f"head 320, seq {seq}", queries=seq, keys=seq, **attention)
    for seq in (1, 6):
        size: dict[str, Any] = {"hidden": HIDDEN, "inner": INNER, "dense_attention": True}
        yield _case("full_layer", f"seq {seq}", seq=seq, **size, **attention)
    yield _case("q4_matvec_pair", "10240 x 2560, 6 vectors", rows=INNER, cols=HIDDEN, batch=6)
    yield _case(
        "multi_layer_ffn", "21 layers", layers=21, hidden=HIDDEN, inner=INNER, residual=True
    )


def _ops_cases() -> Iterator[Case]:
    square: dict[str, Any] = {"rows": HIDDEN, "cols": HIDDEN}
    yield _case("q4_matvec", "10240 x 2560", rows=INNER, cols=HIDDEN)
    yield _case("q4_matvec", "2560 x 2560, 32 vectors", batch=32, **square)
    yield _case("q4_matvec", "2560 x 2560, float32", precision="float32", **square)
    experts: dict[str, Any] = {"experts": 8, "tokens": 1, "k": 2, "shared": True}
    yield _case("q4_matvec", "2 of 8 experts, 768 x 2560", rows=768, cols=HIDDEN, **experts)
    yield _case("q4_matvec_pair", "2560 x 2560", **square)
    yield _case("q4_vecmat", "2560 x 2560", **square)
    yield _case("dequantize", "128 rows of 2560", picks=128, **square)
    yield _case("multi_layer_ffn", "2 layers of 1024", layers=2, hidden=1024, inner=4096)
    yield _case("moe_ffn", "2 of 8 experts of 1024", hidden=1024, inner=512, count=8, top_k=2)
    yield _case("full_layer", "1024, seq 1", seq=1, hidden=1024, inner=4096, heads=(8, 4), dim=128)
    yield from (case for case in _main_cases() if case.operation.startswith("matmul"))
    yield _case("quantize_q8", "128 x 2560", shape=(128, HIDDEN))
    yield _case("geglu", "128 x 10240", shape=(128, INNER), activation="silu")
    yield _case("rms_norm", "128 x 2560", shape=(128, HIDDEN))
    yield _case("softmax", "128 x 2560", shape=(128, HIDDEN))
    yield _case("top_k", "8 of 128, 256 rows", shape=(256, 128), k=8)
    yield _case("concatenate", "2 of 128 x 2560", shapes=((128, HIDDEN),) * 2)
    yield _case("rope", "128 x 8 x 320", shape=(128, 8, 320))
    yield _case("add", "128 x 2560", shape=(128, HIDDEN))
    yield _case("multiply", "128 x 2560", shape=(128, HIDDEN))
    yield _case("scale", "128 x 2560", shape=(128, HIDDEN), factor=1.5)
    yield from (case for case in _peer_cases() if case.size.get("dim") == 128)


def _peer_cases() -> Iterator[Case]:
    for batch in (1, 6, 128):
        yield _case(
            "q4_matvec", f"10240 x 2560, batch {batch}", rows=INNER, cols=HIDDEN, batch=batch
        )
    for heads, dim in (((8, 4), 320), ((32, 8), 128), ((9, 3), 64)):
        size: dict[str, Any] = {"heads": heads, "dim": dim}
        label = f"{heads[0]}/{heads[1]} x {dim}"
        for kv in ("float32", "float16"):
            name = f"{label}, 1 of 4096, {kv}"
            yield _case("causal_attention", name, queries=1, keys=4096, kv=kv, **size)
        yield _case("causal_attention", f"{label}, 512 prompt", queries=512, keys=512, **size)


def _fusion_cases() -> Iterator[Case]:
    label = "one affine row of 2560, times 1.5"
    yield _case("dequantize", label, format="affine4", rows=64, cols=HIDDEN, picks=1, scale=1.5)
    yield _case(
        "dequantize", "512 rows of 2560, times 1.5", rows=4096, cols=HIDDEN, picks=512, scale=1.5
    )
    for batch in (1, 128):
        yield _case(
            "q4_matvec_pair", f"640 x 2560, batch {batch}", rows=640, cols=HIDDEN, batch=batch
        )
    yield _case("q4_matvec_pair", "10240 x 2560, batch 6", rows=INNER, cols=HIDDEN, batch=6)
    for batch in (1, 128):
        label = f"576 x 1536, batch {batch}"
        yield _case("multi_layer_ffn", label, layers=1, hidden=576, inner=1536, batch=batch)


def _strategy_cases() -> Iterator[Case]:
    for format in ("i2_s", "q4_0"):
        yield _case(
            "full_layer", "BitNet b1.58 2B", format=format, seq=128, hidden=HIDDEN, inner=6912,
            heads=(20, 5), dim=128, extras=("attn_sub_norm", "ffn_sub_norm"), activation="relu2",
        )  # fmt: skip


_SUITES = {
    "test": _test_cases,
    "main": _main_cases,
    "ops": _ops_cases,
    "peers": _peer_cases,
    "fusion": _fusion_cases,
    "strategies": _strategy_cases,
}


def cases(suite: str = "test") -> list[Case]:
    """Returns the cases of a suite.

    "test" has small, irregular sizes. "main", "ops", "peers", "fusion" and "strategies" are the
    benchmarks, with the sizes of real models.
    """
    return list(choice("cases", "suite", suite, _SUITES)())
