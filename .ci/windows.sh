#!/usr/bin/env bash
# Cross-compiles the Windows wheel into dist/, and runs the tests and the main benchmark on it under
# Wine, with Windows's own CPython. With --compile-only, it just compiles a sample of the source.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/functions.sh
unset CC CXX CMAKE_C_COMPILER_LAUNCHER CMAKE_CXX_COMPILER_LAUNCHER # Zig has a cache of its own

version=$(python -c "import sysconfig; print(sysconfig.get_python_version())")
windows=$work/windows
pip install -q uv "$zig" "$(grep -o 'vulkan-object==[0-9.]*' pyproject.toml)"
conda "$windows" --platform win-64 "python=$version"
rm -rf "${windows:?}/lib" # pip's copy for Linux, which Wine could mistake for the folder Lib

export SETUPTOOLS_EXT_SUFFIX=.cp${version/./}-win_amd64.pyd
toolchain=-DCMAKE_TOOLCHAIN_FILE=$PWD/cmake/zig.cmake
options=(
  -GNinja "$toolchain" -DFASTQ4_WERROR=ON -DPYBIND11_USE_CROSSCOMPILING=ON
  "-DPython_INCLUDE_DIR=$windows/include" "-DPython_LIBRARY=$windows/libs/python${version/./}.lib"
)

if [ "${1:-}" = --compile-only ]; then
  cmake -S . -B "$work/build" "${options[@]}" -DSKBUILD=2 "-Dpybind11_DIR=$pybind11_dir" \
    -DCMAKE_BUILD_TYPE=Check --log-level=ERROR # a type without flags, so it does not optimize
  # Every object but the kernels, and of those one format on each instruction set.
  ninja -C "$work/build" -t targets all | grep -o '^[^:]*\.obj' |
    awk '!/_kernels/ || /_q4_k\.dir/' | xargs ninja -C "$work/build" --quiet
  exit
fi

step "The wheel for Windows"
wheel=$work/wheel
CMAKE_ARGS="${options[*]}" _PYTHON_HOST_PLATFORM=win-amd64 \
  python -m build -qq --wheel --no-isolation --outdir "$wheel"
mkdir -p dist && cp "$wheel"/*-win_amd64.whl dist/

step "Wine"
need wine wine
need /usr/lib/wine/wine64 wine64
need Xvfb xvfb
need /usr/share/vulkan/icd.d/lvp_icd.x86_64.json mesa-vulkan-drivers
install_needed
# Wine reaches Vulkan only through a display.
Xvfb -displayfd 3 3>"$work/display" &>/dev/null &
display_pid=$!
trap 'wineserver -k || true; kill $display_pid; wait; rm -rf "$work"' EXIT
until [ -s "$work/display" ]; do sleep 0.1; done
DISPLAY=:$(<"$work/display")
export DISPLAY WINEPREFIX=$work/wine WINEDEBUG=-all LC_ALL=C.UTF-8
# Microsoft's runtimes come with this Python, and Wine's crash NumPy and PyTorch. A crash must not
# wait in Wine's debugger.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe,mscoree,mshtml="
export KMP_AFFINITY=disabled # PyTorch's OpenMP would call a function that Wine 8 lacks
mkdir "$WINEPREFIX"
wineserver -p &>/dev/null
wine winecfg -v win10 &>/dev/null

# Wine 8 lacks this DLL, which packages written in Rust need. An older function does the same job.
printf 'EXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >"$work/random.def"
python -m ziglang cc -target x86_64-windows-gnu -c -x c /dev/null -o "$work/empty.obj"
python -m ziglang lld-link -dll -noentry -machine:x64 "-def:$work/random.def" "$work/empty.obj" \
  -out:"$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"

# Python under Wine 8 cannot start if its output is a file, so it always gets a pipe.
in_wine() { wine "$@" </dev/null 2>&1 | cat; }

uv pip install -q --target "$windows/Lib/site-packages" --python-platform x86_64-pc-windows-msvc \
  --python-version "$version" --only-binary :all: -r pyproject.toml --extra test pip
in_wine "$windows/python.exe" -m pip install -q --no-index --no-warn-script-location "$wheel"/*.whl
in_wine "$windows/Scripts/fastq4.exe" info

step "A C program that links to the wheel's DLL, and imagined layouts of CPUs"
package=$windows/Lib/site-packages/fastq4
ls "$package"-*.dist-info/licenses/{zig,mingw-w64}.txt >/dev/null
cmake -G Ninja -S examples/c -B "$work/c" "$toolchain" -DCMAKE_BUILD_TYPE=Release \
  "-Dfastq4_DIR=$package/lib/cmake/fastq4" --log-level=WARNING
cmake --build "$work/c"
in_wine "$work/c/matvec.exe"
python -m ziglang cc -target x86_64-windows-gnu -O3 -g0 -I csrc \
  tests/support/windows/cpu_layouts.c -o "$work/cpu_layouts.exe"
in_wine "$work/cpu_layouts.exe"

step "The ordinary tests"
PYTEST_ADDOPTS="-q" in_wine "$windows/python.exe" -m pytest -p no:cacheprovider

step "Each Vulkan kernel, on lavapipe"
PYTEST_ADDOPTS="-q --no-skips" in_wine "$windows/python.exe" -m pytest -p no:cacheprovider -n 0 \
  -m vulkan -k "(q4_0 or every_other_kernel) and not discrete" tests/backends/test_kernel_coverage.py

step "The main benchmark"
in_wine "$windows/python.exe" bench/run.py

step "Passed"
