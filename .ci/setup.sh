# Sourced by .ci/run and .ci/full. It installs the packages that the tests need.
#
# The Python packages install in the background. Call `wait_for python-packages` before using pip.

source .ci/functions.sh

# The packages of `pip install ".[test]"`, without fastq4 itself, which must wait for the compiler.
python - >"$work/test-requirements.txt" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
wanted = [*project["dependencies"], *extras["llm"], *extras["test"]]
print(*(name for name in wanted if not name.startswith("fastq4")), sep="\n")
PYTHON
# atheris fuzzes the file readers, and ziglang compiles for macOS.
in_background python-packages pip install -q \
  -r "$work/test-requirements.txt" -r .ci/lint-requirements.txt atheris "$zig"

need c++ g++
need ccache ccache
need qemu-x86_64 qemu-user
need clang-19 clang-19
need /usr/lib/llvm-19/lib/clang/19/lib/linux libclang-rt-19-dev
need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
need /usr/aarch64-linux-gnu/include/stdio.h libc6-dev-arm64-cross
need /usr/include/simde libsimde-dev
install_needed
