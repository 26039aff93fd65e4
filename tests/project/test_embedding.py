"""What `import fastq4` loads, and building a C program or an extension against the package."""

import re
import shutil
import subprocess
import sys

import pytest

import fastq4
from support import ROOT

EXAMPLES = ROOT / "examples"


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_subpackages_are_imported_on_first_access(run_python):
    assert (
        run_python("print(fastq4.llm.load.__name__, fastq4.testing.cases.__name__)") == "load cases"
    )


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
    assert not [
        n for n in loaded if re.match(r"fastq4\.(_backends\.gpu|_metal|_vulkan|llm|_files$)", n)
    ]
    assert all(name in dir(fastq4) and hasattr(fastq4, name) for name in fastq4.__all__)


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
