"""Tunes a GPU: tries each value of each setting in turn, keeps the fastest, and saves them."""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastq4
from fastq4._backends.gpu import Device, open_device, tuning_file
from fastq4._backends.gpu.shaders import KernelVariant, Shaders
from fastq4._backends.gpu.tuning import CANDIDATES, Tuning
from fastq4._info import gpu_check
from fastq4._info.gpu_probes import all_variants
from harness import gpu_jobs, sweeps, weights, wording
from harness.gpu_jobs import Job
from harness.report import Row, Summary
from harness.request import Request
from harness.timing import Timing, Workload, time_interleaved

THRESHOLD = "auto_multiply_adds"  # it is a race against the CPU, and not between kernels
THRESHOLD_SIDE = 2048  # of the square matrices in that race
_MIN_GAIN = 1.02  # a smaller one may be noise
_TOLERANCE = 1e-2  # of a chain of products, relative to its largest result

# The jobs whose time a setting affects, each a function of gpu_jobs and its arguments.
Jobs = tuple[tuple[Any, ...], ...]
_ONE_VECTOR, _SMALL_BATCH, _PROMPT = (((gpu_jobs.products, n),) for n in (1, 6, 256))
_DECODING: Jobs = ((gpu_jobs.attention, 256), (gpu_jobs.attention, 4096))
_SPLIT_SUMS: Jobs = (*_DECODING, (gpu_jobs.vecmat,))
_ALL_KINDS: Jobs = (*_ONE_VECTOR, *_PROMPT, *_DECODING)  # for a setting that is not listed
JOBS: dict[str, Jobs] = {
    "matvec_rows": _ONE_VECTOR,
    "matvec_simdgroups": _ONE_VECTOR + _SMALL_BATCH,
    "batch_rows": _SMALL_BATCH,
    "tile_vectors": (*_PROMPT, (gpu_jobs.products, 48)),
    "tile_outputs": _PROMPT,
    "max_small_batch": ((gpu_jobs.products, 12), (gpu_jobs.products, 20)),
    "min_tiled_expert_tokens": ((gpu_jobs.experts, 24),),
    "attention_threads": _DECODING,
    "target_threads": _SPLIT_SUMS,
    "max_parts": _SPLIT_SUMS,
    "max_norm_threads": ((gpu_jobs.norms, 1), (gpu_jobs.norms, 256)),
}


def _checked(run: Callable[[], Any], job: Job) -> Workload:
    error = np.abs(run() - job.expected).max() / np.abs(job.expected).max()
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"its results differ from the CPU's by {error:.2g}")
    return Workload(run)


def _workload(device: Device, shaders: Shaders, job: Job) -> Workload:
    """Each workload has its own program, since a program keeps the kernels that it first ran."""
    program = job.compile(device.backend)

    def run() -> Any:
        device.shaders = shaders
        return program()

    return _checked(run, job)


def _time_values(request: Request, device: Device, tuning: Tuning, field: str) -> dict[int, Timing]:
    """Each value's geometric mean over the jobs. One that fails is noted and left out."""
    jobs = [make(*arguments) for make, *arguments in JOBS.get(field, _ALL_KINDS)]
    workloads: dict[int, list[Workload]] = {}
    for value in CANDIDATES[device.backend][field]:
        shaders = device.make_shaders(dataclasses.replace(tuning, **{field: value}))
        try:
            workloads[value] = [_workload(device, shaders, job) for job in jobs]
        except (ArithmeticError, MemoryError, RuntimeError) as fault:
            request.report.note(f"{field} = {value} is left out: {fault}.")
    if not workloads:
        raise SystemExit(f"no value of {field} works, so nothing was saved; see `fastq4 gpu-check`")
    by_job = [
        time_interleaved({str(value): each[i] for value, each in workloads.items()})
        for i in range(len(jobs))
    ]
    return {int(value): timing for value, timing in sweeps.mean_times(by_job).items()}


def _choose_value(request: Request, device: Device, tuning: Tuning, field: str) -> int:
    times, current = _time_values(request, device, tuning, field), getattr(tuning, field)
    chosen = sweeps.choose(times, current, _MIN_GAIN)
    before = times.get(current, times[chosen]).seconds
    for value, timing in times.items():
        row = sweeps.row(device.backend, field, value, timing, before, value == chosen)
        request.report.add(row)
    return chosen


def _choose_threshold(request: Request, device: Device) -> int:
    """The least work at which the GPU beats the CPU, both with one vector and with a batch."""
    w = fastq4.quantize(weights.random_matrix(THRESHOLD_SIDE, THRESHOLD_SIDE))
    in_place = [copy.deepcopy(w) for _ in range(weights.copies_to_overflow_cache(w.nbytes))]
    packed = [each.pack() for each in in_place]

    def race(count: int, vectors: int) -> tuple[float, Timing]:
        """The GPU's speed-up, and its time."""
        ours, theirs = (
            itertools.islice(itertools.cycle(each), count // vectors) for each in (in_place, packed)
        )
        job, on_cpu = gpu_jobs.chain(ours, vectors), gpu_jobs.chain(theirs, vectors, "fast")
        workloads = {"gpu": _workload(device, device.shaders, job)}
        times = time_interleaved(workloads | {"cpu": Workload(on_cpu.compile("cpu"))})
        return times["cpu"].seconds / times["gpu"].seconds, times["gpu"]

    candidates = CANDIDATES[device.backend][THRESHOLD]
    for work in candidates:
        count = work // THRESHOLD_SIDE**2
        gain, timing = min(race(count, vectors) for vectors in (1, min(count, 64)))
        is_chosen = gain > 1 or work == candidates[-1]
        on_cpu = gain * timing.seconds
        request.report.add(sweeps.row(device.backend, THRESHOLD, work, timing, on_cpu, is_chosen))
        if is_chosen:
            break
    return work


def _usual_variants(device: Device) -> list[KernelVariant]:
    """Each kernel in each format, head size and type of cache, without the unaligned variants."""
    usual: dict[object, KernelVariant] = {}
    for kernel, variant in all_variants(device):  # which lists the aligned ones first
        kind = kernel, variant._replace(alignment=0, loads_vec4=False)
        usual.setdefault(kind, (kernel, variant))
    return list(usual.values())


def sweep(request: Request, backend: str) -> None:
    device = open_device(backend)
    order = dict.fromkeys([*JOBS, *sorted(CANDIDATES[backend], key=THRESHOLD.__eq__)])
    fields = [field for field in order if field in CANDIDATES[backend] and request.wants(field)]
    if not fields:
        return
    request.report.note(f"Tuning {backend} on {device.properties.name}.")
    request.report.reserve("setting", fields)
    request.report.reserve("value", [str(max(CANDIDATES[backend][THRESHOLD]))])
    original, tuning = device.shaders, device.shaders.tuning
    try:
        for done, field in enumerate(fields):
            request.report.progress(done, len(fields), field)
            if field == THRESHOLD:
                device.shaders = device.make_shaders(tuning)
                value = _choose_threshold(request, device)
            else:
                value = _choose_value(request, device, tuning, field)
            tuning = dataclasses.replace(tuning, **{field: value})
        device.retune(tuning)
        faults = gpu_check.check_kernels(device, _usual_variants(device), request.report.progress)
    finally:
        device.retune(original.tuning)
    if wrong := [name for name, fault in faults.items() if fault]:
        raise SystemExit(f"nothing was saved, since these kernels fail: {'; '.join(wrong)}")
    try:
        tuning_file.write(backend, device.properties.name, tuning)
    except OSError as fault:
        raise SystemExit(f"cannot save {tuning}: {fault}") from None
    request.report.note(f"\nAll {len(faults)} kernels are right. Saved {tuning_file.path()}.")


def summarize(rows: list[Row]) -> Summary:
    chosen = [f"{row['setting']} = {row['value']}" for row in rows if row["chosen"]]
    return {
        "Measured": (
            "Each value of each setting, with the best values so far for the others, on programs "
            "of the kernels that it affects. Each result was first compared with the CPU's."
        ),
        rows[0]["backend"]: ", ".join(chosen) or "Nothing was chosen.",
        "Columns": (
            f"'speed-up' is over the setting's earlier value, which stays unless another is "
            f"{_MIN_GAIN - 1:.0%} faster. For {THRESHOLD} it is over the CPU. {wording.TIMES}"
        ),
    }
