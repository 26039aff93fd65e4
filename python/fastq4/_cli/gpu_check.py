"""`fastq4 gpu-check`: tells the user whether work will really run on a GPU."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from .._core.settings import BACKEND_NAMES

HELP = "check that a hardware GPU runs fastq4's kernels and gives the CPU's numbers"

_LARGEST_PROBE = 16384


def _probe_size(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _LARGEST_PROBE):
        raise argparse.ArgumentTypeError(f"expected 1 to {_LARGEST_PROBE}, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--probe",
        type=_probe_size,
        metavar="N",
        help="test with N x N matrices (default: 1024, or a quick test on a software device)",
    )
    parser.add_argument(
        "--all", action="store_true", help="also run every variant of every kernel (takes minutes)"
    )
    parser.add_argument("--backend", choices=BACKEND_NAMES, help="default: the first GPU found")


def _lines(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    device, shaders, size = report["device"], report["shaders"], report["probe_size"]
    yield "back end", report["backend"]
    yield "device", device["name"] if device else "none"
    if len(report["devices"]) > 1:
        yield "devices", "; ".join(f"{n}: {name}" for n, name in enumerate(report["devices"]))
    if device:
        yield "architecture", device["architecture"] or "unknown"
        yield "kind", "hardware" if device["is_hardware"] else "emulated or software"
        if report["backend"] == "metal":
            yield "Apple GPU", "yes" if device["is_apple"] else "no"
        yield "memory", "shared with the CPU" if device["shares_memory"] else "its own"
        width = f"of {device['simd_width']} threads"
        yield "SIMD groups", width if device["has_simd_groups"] else "none, so slower kernels run"
        yield "working set", f"{device['working_set_bytes'] / 2**30:.1f} GiB recommended"
        yield "tuning", report["tuning_file"] or "the defaults"
    yield "total memory", f"{report['total_memory_bytes'] / 2**30:.1f} GiB"
    yield "shaders", "{state}; {libraries} libraries in {compile_ms:.0f} ms".format(**shaders)
    for name, probe in report["probes"].items():
        checksum = "not finite" if probe["checksum"] is None else f"{probe['checksum']:.6g}"
        shape = "" if name == "attention" else f"{size} x {size}, "
        times = f"cold {probe['cold_ms']:.1f} ms, warm {probe['warm_ms']:.1f} ms"
        growth = f"memory {probe['memory_growth_bytes'] / 2**20:+.1f} MiB"
        outcome = "matches the CPU" if probe["matches_cpu"] else "DIFFERS from the CPU"
        yield f"{name} probe", f"{shape}{times}, {growth}, checksum {checksum}, {outcome}"
    if kernels := report["kernels"]:
        wrong = {name: fault for name, fault in kernels.items() if fault}
        yield "kernel variants", f"{len(kernels) - len(wrong)} of {len(kernels)} match the CPU"
        yield from (("FAILS", f"{name}: {fault}") for name, fault in wrong.items())


def _show_progress(done: int, total: int, name: str) -> None:
    if sys.stderr.isatty():
        line = f"[{done + 1}/{total}] {name[:60]}" if done + 1 < total else ""
        print(line.ljust(79), end="\r", file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace) -> int:
    from .._info.gpu_check import check

    backend = None if arguments.backend == "auto" else arguments.backend
    report = check(backend, arguments.probe, _show_progress if arguments.all else None)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _lines(report):
            print(f"{label:16} {text}")
        if report["verdict"] == "PASS":
            print("PASS: a hardware GPU ran the probes, and its numbers match the CPU's")
        else:
            print(f"FAIL: {report['reason']}\nRemedy: {report['remedy']}")
    return 0 if report["verdict"] == "PASS" else 2
