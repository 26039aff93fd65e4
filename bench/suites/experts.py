"""The experts suite: `moe_ffn` on a layer of Qwen3-30B-A3B's shape, beside ggml's `mul_mat_id`."""

import functools
import itertools
from typing import Any

import numpy as np

import fastq4
from fastq4.testing import Reference
from fastq4.testing._case import BoundCall
from harness import wording
from harness.limits import Probes
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from harness.timing import PEER_PAUSE, Workload, in_sequence, time_interleaved, with_options
from harness.weights import random_matrix
from peers import ggml

_COUNT, _TOP_K, _INNER, _HIDDEN = 128, 8, 768, 2048
_SHAPES = (_INNER, _HIDDEN), (_INNER, _HIDDEN), (_HIDDEN, _INNER)  # of the gate, up and down
_FORMATS, _TOKENS = ("q4_0", "q4_k"), (1, 256)
_TOLERANCE = 0.05  # Results are about 0.25, and both libraries round activations to int8.


def _random_stack(format: str, rows: int, cols: int, rng: np.random.Generator) -> fastq4.QTensor:
    """Its rows are drawn from a smaller matrix, since quantizing all of them would take long."""
    pool = fastq4.quantize(random_matrix(2 * rows, cols), format).data
    drawn = pool[rng.integers(len(pool), size=(_COUNT, rows))]
    return fastq4.QTensor.from_buffer(drawn, format, (_COUNT, rows, cols))


def _batches(router: Any, tokens: int, rng: np.random.Generator) -> Any:
    """Returns (batches, tokens, hidden). Single tokens share no expert, so none is in a cache."""
    if tokens > 1:
        return rng.standard_normal((1, tokens, _HIDDEN), dtype=np.float32)
    wanted = rng.permutation(_COUNT).reshape(-1, 1, _TOP_K)
    return router[wanted].sum(2) * (_HIDDEN / _TOP_K) ** 0.5


def _expected(stacks: list[fastq4.QTensor], x: Any, chosen: Any) -> Any:
    """The (k, hidden) outputs of one token's experts."""
    exact, (gate, up, down) = Reference(rounds=False), stacks

    def output(e: int) -> Any:
        h = exact.geglu(exact.q4_matvec(gate[e], x), exact.q4_matvec(up[e], x), "silu")
        return exact.q4_matvec(down[e], h)

    return np.stack([output(e) for e in chosen])


def _measure(router: Any, stacks: list[fastq4.QTensor], x: Any, threads: int) -> Row:
    scores, chosen = fastq4.top_k(x @ router.T, _TOP_K, backend="cpu")
    weights = fastq4.softmax(scores[-1], backend="cpu")[..., None]
    expected = _expected(stacks, x[-1, -1], chosen[-1, -1])
    workloads, results = {}, []
    for repack in {False, ggml.can_repack(stacks[0].format)}:
        products = ggml.ExpertProducts(stacks, x, chosen, threads=threads, repack=repack)
        workloads[f"ggml, repack={repack}"] = Workload(products.run, len(x), PEER_PAUSE)
        results.append((weights * products.result()).sum(1))
    packed_stacks = [w.pack() for w in stacks]
    for layout, (gate, up, down) in {"in place": stacks, "packed": packed_stacks}.items():
        experts = fastq4.Experts(router=router, gate=gate, up=up, down=down, top_k=_TOP_K)
        calls = [functools.partial(fastq4.moe_ffn, experts, batch) for batch in x]
        workloads[layout] = with_options(in_sequence(calls), backend="cpu", threads=threads)
        results.append(calls[-1](backend="cpu"))
    for result in results:
        np.testing.assert_allclose(result[-1], (weights[-1] * expected).sum(0), atol=_TOLERANCE)
        np.testing.assert_allclose(result, results[0], atol=_TOLERANCE)

    probes, expert_bytes = Probes(threads), sum(w[0].nbytes for w in stacks)
    used = np.unique(chosen[-1]).size
    probes.add_memory([BoundCall(fastq4.moe_ffn, packed_stacks)], used * expert_bytes)
    probes.add_int8(chosen[-1].size * 3 * _INNER * _HIDDEN)
    times = time_interleaved(workloads | probes.workloads, 9)
    in_place, packed, limit = times["in place"], times["packed"], probes.limit(times)
    assert limit
    theirs = min(time.seconds for name, time in times.items() if name.startswith("ggml"))
    return {
        "ggml ms": theirs * 1e3,
        "ms": in_place.seconds * 1e3,
        "packed ms": packed.seconds * 1e3,
        "spread": packed.spread,
        "speed-up": theirs / in_place.seconds,
        "packed speed-up": theirs / packed.seconds,
        "packed, of limit": limit.seconds / packed.seconds,
        "limit": limit.kind,
    }


def run(request: Request) -> None:
    ggml.require("experts")
    rng = np.random.default_rng(1)
    router = rng.standard_normal((_COUNT, _HIDDEN), dtype=np.float32) / _HIDDEN**0.5
    for done, format in enumerate(_FORMATS):
        batches = [n for n in _TOKENS if request.wants(f"{format} {n}")]
        if not batches:
            continue
        request.report.progress(done, len(_FORMATS), format)
        stacks = [_random_stack(format, *shape, rng) for shape in _SHAPES]
        for tokens, threads in itertools.product(batches, request.threads):
            figures = _measure(router, stacks, _batches(router, tokens, rng), threads)
            request.report.add({"weights": format, "tokens": tokens, "threads": threads} | figures)


def summarize(rows: list[Row]) -> Summary:
    summary = {
        "Measured": (
            f"moe_ffn on the CPU, with {_TOP_K} of {_COUNT} experts of {_INNER} x {_HIDDEN} and a "
            "float32 router. The experts are read from memory."
        ),
        "Against": (
            "ggml's three mul_mat_id and SwiGLU, in the faster of its two weight layouts. It is "
            "given the chosen experts and does not add up their outputs, while fastq4's time "
            "includes both. The limit is the time to only read the chosen experts ('memory') or "
            "to only do their multiply-adds in registers ('int8'), whichever is longer."
        ),
    }
    for tokens in dict.fromkeys(row["tokens"] for row in rows):
        chosen = [row for row in rows if row["tokens"] == tokens]
        shares = [row["packed, of limit"] for row in chosen]
        summary[wording.counted(tokens, "token")] = (
            f"Packed, fastq4 runs at {wording.span(row['packed speed-up'] for row in chosen)} "
            f"ggml's speed, and at {wording.span(shares, '{:.0%}'.format)} of this machine's limit."
            + wording.above_limit(shares)
        )
    summary["Columns"] = (
        f"'ms' and 'speed-up' are for weights in place. {wording.LAYOUTS} {wording.TIMES}"
    )
    return summary


SUITE = Suite(
    "a mixture of experts, beside llama.cpp's kernels (needs llama-cpp-python)",
    run,
    summarize,
    Chart("packed speed-up", "speed-up over ggml", ("weights", "tokens")),
)
