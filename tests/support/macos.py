"""A pytest plugin that makes a Mac's other libraries behave as the tests expect."""

import contextlib
import sys

# On an M4, Accelerate leaves floating-point flags set, and NumPy reports them after any matmul.
SPURIOUS_WARNINGS = [
    f"ignore:{flag} encountered in matmul:RuntimeWarning"
    for flag in ("divide by zero", "overflow", "invalid value")
]


def pytest_configure(config):
    if sys.platform != "darwin":
        return
    for line in SPURIOUS_WARNINGS:
        config.addinivalue_line("filterwarnings", line)
    with contextlib.suppress(ImportError):
        import mlx.core as mx

        mx.set_default_device(mx.cpu)  # whose encoder the tests compare bytes with
