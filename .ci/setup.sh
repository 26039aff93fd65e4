# Sourced by the CI scripts: system packages, and a fresh virtual environment in $work.

step() { printf '\n== %s (at %d s)\n' "$1" $SECONDS; }

# need COMMAND_OR_PATH PACKAGE...
need() {
  if [ -e "$1" ] || command -v "$1" >/dev/null; then return; fi
  shift
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq --no-install-recommends "$@"
}

need c++ g++
need ccache ccache
need qemu-x86_64 qemu-user
need clang-19 clang-19
need /usr/lib/llvm-19/lib/clang/19/lib/linux libclang-rt-19-dev
need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
need /usr/aarch64-linux-gnu/include/stdio.h libc6-dev-arm64-cross
need /usr/include/simde libsimde-dev

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
source "$work/venv/bin/activate"

# The kernels are compiled once, however many copies of the source are built, each in build/NAME.
cat >"$work/cached" <<'SCRIPT'
#!/bin/sh
CCACHE_BASEDIR=${PWD%/build/*} CCACHE_NOHASHDIR=1 exec ccache "$@"
SCRIPT
chmod +x "$work/cached"
export CC=${CC:-cc} CXX=${CXX:-c++} # or each Python would name its own
export CCACHE_DIR=${CCACHE_DIR:-$work/ccache}
export CMAKE_C_COMPILER_LAUNCHER=$work/cached CMAKE_CXX_COMPILER_LAUNCHER=$work/cached
pip install -q cmake ninja pybind11 scikit-build-core

# building NAME 'OPTION=VALUE;...' COMMAND...: for a command that builds the package.
building() {
  rm -rf "build/$1"
  SKBUILD_BUILD_DIR=build/$1 \
    SKBUILD_CMAKE_DEFINE="FASTQ4_WERROR=ON;pybind11_DIR=$pybind11_dir${2:+;$2}" "${@:3}"
}
pybind11_dir=$(python -m pybind11 --cmakedir) # pip's own copy has a new path each time

# conda FOLDER PACKAGE...
conda() {
  command -v micromamba >/dev/null || { echo "CI needs micromamba, for ${*:2}" >&2 && false; }
  micromamba create -qy -p "$1" -c conda-forge "${@:2}" >/dev/null
}
