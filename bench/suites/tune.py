"""The tune suite: sweeps the shapes of one back end's kernels on this machine."""

from harness import kernel_variants
from harness.plot import Chart
from harness.report import Row, Summary
from harness.request import Request, Suite
from suites import cpu_tuning, gpu_tuning

# By back end, a module with `sweep(request, backend)` and `summarize(rows)`. Each of its rows has
# the columns "backend", "setting", "value" and "speed-up".
_SWEEPS = {"cpu": cpu_tuning, "metal": gpu_tuning, "vulkan": gpu_tuning}


def run(request: Request) -> None:
    backends = [backend for backend in request.backends if backend in _SWEEPS]
    if not backends:
        raise SystemExit(f"nothing to tune; --backend must be one of {', '.join(_SWEEPS)}")
    if "cpu" in backends and (reason := kernel_variants.why_unavailable()):
        backends.remove("cpu")
        if not backends:
            raise SystemExit(f"cannot tune the CPU: {reason}")
        request.report.note(f"The CPU is left out: {reason}.")
    for backend in backends:
        _SWEEPS[backend].sweep(request, backend)


def summarize(rows: list[Row]) -> Summary:
    summary: Summary = {}
    for backend in dict.fromkeys(row["backend"] for row in rows):
        summary |= _SWEEPS[backend].summarize([row for row in rows if row["backend"] == backend])
    return summary


SUITE = Suite(
    "sweeps the shapes of a back end's kernels, to find the fastest for this machine",
    run,
    summarize,
    Chart("speed-up", "speed-up over the setting before", ("backend", "setting", "value")),
)
