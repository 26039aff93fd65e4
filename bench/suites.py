"""The benchmark suites. Each takes its cases from `fastq4.testing`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import fastq4
from baseline import numpy_call
from checking import Checker, kernels_of
from fastq4.testing import Case, cases
from fastq4.testing._case import ACTIVATION_DTYPES, BoundCall
from formats import formats_suite
from gpu import gpu_suite, shader_rows
from models import model_suite
from peers import METAL_PEERS, PEERS
from plan import Plan, describe_weights
from pytorch import pytorch_rows
from report import Chart, Row
from strategies import strategies_suite
from threads import threads_suite
from timing import (
    STREAM_BYTES,
    Contestant,
    blas_threads,
    copies_to_stream,
    in_turn,
    is_weight,
    memory_reader,
    race,
    under,
    with_copied_weights,
)

_BLAS_SPINS_FOR = 0.1
_PEER_TOLERANCE = 0.05  # they round activations in their own ways


def _kernel_seconds(contestant: Contestant) -> float:
    """The kernels' own medians, added up for one call."""
    with fastq4.profile() as measured:
        for _ in range(3):
            contestant.run()
    return sum(k.median_ns * k.calls for k in kernels_of(measured)) / 3e9 / contestant.calls


def _is_memory_bound(case: Case, moved: int) -> bool:
    return (
        moved > 2 << 20
        and 0 < case.multiply_adds < 16 * moved
        and "attention" not in case.operation
    )


def main_suite(plan: Plan) -> None:
    plan.report.note(
        "Medians; spread is between the quartiles. Rows with a share of the memory limit "
        "read their weights from memory, not from a cache."
    )
    variants = [v for case in cases("main") for v in case.variants(["q4_0"], _layouts(case))]
    for case in plan.each(variants):
        call = case.call()
        checker, plain = Checker(case, call), numpy_call(call)
        kernels, *_ = [checker.run(call, backend=backend) for backend in plan.backends]
        moved = sum(kernel.bytes * kernel.calls for kernel in kernels)
        streams = _is_memory_bound(case, moved)
        ours = in_turn(
            with_copied_weights(call, min(copies_to_stream(moved), 48) if streams else 1)
        )
        size = sum(array.nbytes for array in plain.args if is_weight(array))
        theirs = with_copied_weights(plain, copies_to_stream(size) if streams and size else 1)

        for threads in plan.threads:
            contestants = {b: under(ours, backend=b, threads=threads) for b in plan.backends}
            if streams:
                contestants["read"] = memory_reader(threads)
            contestants["numpy"] = in_turn(
                theirs, _BLAS_SPINS_FOR if case.multiply_adds > 1e6 else 0
            )
            with blas_threads(threads):
                times = race(contestants, 5)
            row: Row = {
                "case": case.name,
                "weights": describe_weights(case) or "-",
                "threads": threads,
            }
            for backend in plan.backends:
                row[f"{backend} ms"] = times[backend].seconds * 1e3
                row[f"{backend} spread"] = times[backend].spread
            best = min(times[backend].seconds for backend in plan.backends)
            row["GB/s"] = moved / best / 1e9
            row["GOP/s"] = 2 * case.multiply_adds / best / 1e9 or None
            row["of limit"] = (
                moved / STREAM_BYTES * times["read"].seconds / best if streams else None
            )
            plan.report.add(row | {"vs NumPy": times["numpy"].seconds / best})


def _layouts(case: Case) -> tuple[bool, ...]:
    if case.operation == "q4_matvec" and "precision" not in case.size:
        return (False, True)
    if case.operation == "q4_vecmat" and "batch" in case.size:  # a Linear's gradient
        return (False, True)
    return (case.operation in ("q4_matvec_pair", "multi_layer_ffn", "full_layer"),)


def ops_suite(plan: Plan) -> None:
    plan.report.note("One copy of the weights, so what fits the cache comes from there.")
    plan.report.reserve("activations", ["activations"])
    plan.report.reserve("kernel", ["matvec/affine4/small-batch"])
    variants = []
    for case in cases("ops"):
        variants += case.variants(
            dtypes=ACTIVATION_DTYPES if case.operation != "dequantize" else ["float32"]
        )
    for case in plan.each(variants):
        call = case.call()
        checker = Checker(case, call)
        row = {
            "case": case.name,
            "weights": describe_weights(case) or "-",
            "activations": case.dtype,
        }
        for machine in plan.machines():
            if machine["backend"] not in ("cpu", "auto"):
                for shader in shader_rows(call, checker, machine["backend"]):
                    plan.report.add(row | shader)
                continue
            kernels = checker.run(call, **machine)
            contestant = under(Contestant(call), **machine)
            seconds, spread = race({"": contestant}, 5)[""]
            inside = _kernel_seconds(contestant)
            plan.report.add(
                row | machine | {
                    "wall ms": seconds * 1e3,
                    "spread": spread,
                    "kernel ms": inside * 1e3,
                    "GB/s": sum(k.bytes * k.calls for k in kernels) / inside / 1e9,
                    "main kernel": kernels[0].name,
                }
            )  # fmt: skip


def peers_suite(plan: Plan) -> None:
    plan.report.note(
        "fastq4's speed-up over each peer, in place and packed. "
        "Products of up to 6 vectors, and decoding, read from memory."
    )
    plan.report.reserve("peer", [name for peers in PEERS.values() for name in peers])
    left_out: set[str] = set()
    for case in plan.each(cases("peers")):
        call = case.call()
        checker = Checker(case, call)
        size = sum(argument.nbytes for argument in call.args)
        vectors = case.size.get("batch") or case.size["queries"]
        copies = copies_to_stream(size) if vectors <= 6 else 1
        ours = {"": with_copied_weights(call, copies)}
        if case.format:
            ours["packed "] = with_copied_weights(
                dataclasses.replace(case, packed=True).call(), copies
            )

        for machine in plan.machines():
            contestants = {}
            for layout, calls in ours.items():
                checker.run(calls[-1], **machine)
                contestants[layout] = under(in_turn(calls), **machine)
            peers = METAL_PEERS if machine["backend"] == "metal" else PEERS
            for name, peer in peers[case.operation].items():
                try:
                    contestants[name], result = peer(call, copies, machine["threads"])
                except ImportError as remedy:
                    if name not in left_out:
                        plan.report.note(f"{name} is left out: {remedy}.")
                    left_out.add(name)
                    continue
                dataclasses.replace(case, tolerance=_PEER_TOLERANCE).check(
                    result, checker.expected(True)
                )
            times = race(contestants)
            for name, (seconds, spread) in times.items():
                row: Row = {
                    "case": case.name,
                    "peer": f"fastq4 {name}".strip() if name in ours else name,
                }
                row |= machine | {"ms": seconds * 1e3, "spread": spread}
                for layout in ("", "packed "):
                    is_compared = layout in ours and name not in ours
                    row[f"{layout}speed-up"] = (
                        seconds / times[layout].seconds if is_compared else None
                    )
                plan.report.add(row)
    pytorch_rows(plan)


def _separately(call: BoundCall) -> Callable[[], Any]:
    """The same result from one direct call for each primitive."""
    if call.func is fastq4.dequantize:
        return lambda: fastq4.scale(fastq4.dequantize(*call.args), call.keywords["scale"])
    if call.func is fastq4.q4_matvec_pair:
        w1, w2, x = call.args
        return lambda: (fastq4.q4_matvec(w1, x), fastq4.q4_matvec(w2, x))
    [(gate, up, down, norm)], x = call.args

    def ffn() -> Any:
        h = fastq4.rms_norm(x, norm)
        h = fastq4.geglu(fastq4.q4_matvec(gate, h), fastq4.q4_matvec(up, h), "silu")
        return fastq4.q4_matvec(down, h)

    return ffn


def fusion_suite(plan: Plan) -> None:
    plan.report.note("Wall time includes Python; the kernel speed-up is what a program gains.")
    for case in plan.each(cases("fusion")):
        call = case.call()
        checker = Checker(case, call)
        ways: dict[str, Callable[[], Any]] = {"separate": _separately(call), "fused": call}
        for machine in plan.machines():
            for way in ways.values():
                checker.run(way, **machine)
            contestants = {name: under(Contestant(way), **machine) for name, way in ways.items()}
            times = race(contestants, 31)
            ratios = sorted(
                _kernel_seconds(contestants["separate"]) / _kernel_seconds(contestants["fused"])
                for _ in range(15)
            )
            row: Row = {"case": case.name, **machine}
            for name, (seconds, spread) in times.items():
                row |= {f"{name} us": seconds * 1e6, f"{name} spread": spread}
            gains = {
                "speed-up": times["separate"].seconds / times["fused"].seconds,
                "kernel speed-up": ratios[7],
            }
            slower = [
                kind
                for kind, gain in zip(("wall", "kernel"), gains.values(), strict=True)
                if gain < 1
            ]
            verdict = (
                f"fused is slower ({' and '.join(slower)} time)" if slower else "fused is faster"
            )
            plan.report.add(row | gains | {"verdict": verdict})


class Suite(NamedTuple):
    run: Callable[[Plan], None]
    chart: Chart
    threads: list[int] | None = None


SUITES = {
    "main": Suite(
        main_suite, Chart("vs NumPy", "speed-up over NumPy float32", ("case", "weights"))
    ),
    "ops": Suite(
        ops_suite, Chart("GB/s", "GB/s inside the kernels", ("case", "weights", "activations"))
    ),
    "peers": Suite(peers_suite, Chart("speed-up", "fastq4's speed-up, in place", ("case", "peer"))),
    "formats": Suite(
        formats_suite, Chart("packed speed-up", "speed-up over ggml", ("weights", "vectors"))
    ),
    "fusion": Suite(fusion_suite, Chart("speed-up", "fused speed-up over separate", ("case",))),
    "strategies": Suite(
        strategies_suite,
        Chart("Throughput", "tokens a second", ("Format", "Strategy"), x="Threads"),
        threads=[1, 2, 4, 8, 12, 16],
    ),
    "threads": Suite(
        threads_suite,
        Chart("slowdown", "time over that with one thread a core", ("case", "threads")),
        threads=[16],
    ),
    "gpu": Suite(gpu_suite, Chart("GB/s", "GB/s on the device", ("case", "backend"))),
    "model": Suite(model_suite, Chart("tokens/s", "tokens a second", ("case", "run by"))),
}
