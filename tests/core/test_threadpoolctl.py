"""threadpoolctl finds and limits the thread pool, whichever package is imported first."""

import os
import subprocess
import sys

import pytest

CHECK_LIMITS = """
import os
def our_pools():
    return [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "fastq4"]
def new_workers():
    before = len(os.listdir("/proc/self/task"))
    fastq4.quantize(numpy.ones((4096, 1024), "f4"))
    return len(os.listdir("/proc/self/task")) - before
(pool,) = our_pools()
assert (pool["num_threads"], pool["version"]) == (4, fastq4.__version__)
with threadpoolctl.threadpool_limits(1):
    assert fastq4.info()["threads"] == 1 and (sys.platform != "linux" or new_workers() == 0)
with threadpoolctl.threadpool_limits(3, user_api="fastq4"):
    assert our_pools()[0]["num_threads"] == 3 and (sys.platform != "linux" or new_workers() == 2)
assert fastq4.info()["threads"] == 4
os.environ["FASTQ4_THREADS"] = "5"
fastq4.configure()
assert our_pools()[0]["num_threads"] == 5, "the default that was restored is still a default"
assert type(threadpoolctl.__loader__) is type(numpy.__loader__)
"""


@pytest.mark.parametrize("order", ["fastq4, threadpoolctl", "threadpoolctl, fastq4"])
def test_threadpoolctl_sees_and_limits_the_pool(order):
    script = f"import sys, numpy, {order}{CHECK_LIMITS}"
    environment = os.environ | {"FASTQ4_THREADS": "4"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


def test_the_import_hook_does_not_make_an_absent_threadpoolctl_look_installed(run_python):
    script = """
        import importlib.util, sys
        sys.path.clear()
        print(importlib.util.find_spec("threadpoolctl"))
    """
    assert run_python(script) == "None"
