"""Being imported into someone else's program, and being built against."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

import fastq4
from support import ROOT

EXAMPLES = ROOT / "examples"
LIMITS = """
import os
def ours():
    return [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "fastq4"]
def workers():
    before = len(os.listdir("/proc/self/task"))
    fastq4.quantize(numpy.ones((4096, 1024), "f4"))
    return len(os.listdir("/proc/self/task")) - before
(pool,) = ours()
assert (pool["num_threads"], pool["version"]) == (4, fastq4.__version__)
with threadpoolctl.threadpool_limits(1):
    assert fastq4.info()["threads"] == 1 and (sys.platform != "linux" or workers() == 0)
with threadpoolctl.threadpool_limits(3, user_api="fastq4"):
    assert ours()[0]["num_threads"] == 3 and (sys.platform != "linux" or workers() == 2)
assert fastq4.info()["threads"] == 4
os.environ["FASTQ4_THREADS"] = "5"
fastq4.configure()
assert ours()[0]["num_threads"] == 5, "the default that was restored is still a default"
assert type(threadpoolctl.__loader__) is type(numpy.__loader__)
"""


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("order", ["fastq4, threadpoolctl", "threadpoolctl, fastq4"])
def test_threadpoolctl_sees_and_limits_the_pool(order):
    script = f"import sys, numpy, {order}{LIMITS}print('end')"
    assert run(sys.executable, "-c", script, env=os.environ | {"FASTQ4_THREADS": "4"}) == "end"


def test_subpackages_load_when_they_are_named(run_python):
    assert (
        run_python("print(fastq4.llm.load.__name__, fastq4.testing.cases.__name__)") == "load cases"
    )


def test_a_loaded_file_refuses_to_be_pickled_whole(tmp_path):
    fastq4.save(tmp_path / "a.gguf", {"w": fastq4.quantize([[1.0] * 32])})
    loaded = fastq4.load(tmp_path / "a.gguf")
    with pytest.raises(TypeError, match="load its path again"):
        pickle.dumps(loaded)
    assert pickle.loads(pickle.dumps(dict(loaded)))["w"].shape == (1, 32)


def test_import_loads_only_the_standard_library_and_no_gpu():
    script = """if True:
        import os, sys, numpy
        modules, environment = set(sys.modules), dict(os.environ)
        import fastq4
        assert os.environ == environment
        print(*set(sys.modules) - modules)
    """
    loaded = run(sys.executable, "-c", script).split()
    packages = {name.split(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages - {"numpy"} == {"fastq4"}
    assert not [n for n in loaded if re.match(r"fastq4\.(_backends.gpu|_metal|_vulkan|llm|_files)", n)]
    assert all(name in dir(fastq4) and hasattr(fastq4, name) for name in fastq4.__all__)


def test_a_missing_threadpoolctl_is_still_missing(run_python):
    script = """
        import importlib.util, sys
        sys.path.clear()
        print(importlib.util.find_spec("threadpoolctl"))
    """
    assert run_python(script) == "None"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
@pytest.mark.slow
class TestDownstream:
    def test_a_c_program(self, tmp_path):
        run("cmake", "-S", EXAMPLES / "c", "-B", tmp_path, f"-Dfastq4_DIR={fastq4.get_cmake_dir()}")
        run("cmake", "--build", tmp_path)
        assert 4 < float(re.search(r"error (.*)%", run(tmp_path / "matvec"))[1]) < 10

    def test_a_python_extension(self, tmp_path, run_python):
        pytest.importorskip("scikit_build_core")
        install = ["install", "--no-build-isolation", "--no-deps", "--target", tmp_path]
        run(sys.executable, "-m", "pip", *install, EXAMPLES / "extension")
        script = """
            import greedy, threadpoolctl
            head, x = fastq4.quantize(np.random.randn(999, 256), "q4_k"), np.random.randn(256)
            assert greedy.next_token(head, x) == (head @ x).argmax()
            print([pool["user_api"] for pool in threadpoolctl.threadpool_info()].count("fastq4"))
            try:
                greedy.next_token(head, x[1:])
            except ValueError as error:
                print(error)
        """
        pools, error = run_python(script).splitlines()
        assert pools == "1" and error.startswith("fastq4_matvec: x has 255 floats")
