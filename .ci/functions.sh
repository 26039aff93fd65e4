# Sourced by the CI scripts. It defines the functions that they share, and makes a fresh virtual
# environment with the build tools in the temporary folder $work.

work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT

step() { printf '\n== %s (at %d s)\n' "$1" $SECONDS; }

# in_background NAME COMMAND...: starts a command, and saves its output for `wait_for`.
declare -A background_pids
in_background() {
  "${@:2}" >"$work/$1.log" 2>&1 &
  background_pids[$1]=$!
}

# wait_for NAME: prints that command's output when it ends, and fails if it failed.
wait_for() {
  local status=0
  wait "${background_pids[$1]}" || status=$?
  cat "$work/$1.log"
  return $status
}

# need COMMAND_OR_PATH PACKAGE: if the first is missing, lists the package for `install_needed`.
needed=()
need() { [ -e "$1" ] || command -v "$1" >/dev/null || needed+=("$2"); }

install_needed() {
  [ ${#needed[@]} != 0 ] || return 0
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq --no-install-recommends "${needed[@]}"
  needed=()
}

# conda FOLDER PACKAGE...: makes an environment from conda-forge.
conda() {
  command -v micromamba >/dev/null || { echo "CI needs micromamba, for ${*:2}" >&2 && false; }
  micromamba create -qy -p "$1" -c conda-forge "${@:2}" >/dev/null
}

python3 -m venv "$work/venv"
source "$work/venv/bin/activate"
pip install -q build cmake ninja pybind11 scikit-build-core
pybind11_dir=$(python -m pybind11 --cmakedir) # an isolated build's copy has a new path each time
zig=$(grep -o 'ziglang==[0-9.]*' pyproject.toml)

# CI builds many copies of the source, each in its own build/NAME. With paths relative to each
# copy's root, ccache compiles the kernels only once.
cat >"$work/cached" <<'SCRIPT'
#!/bin/sh
CCACHE_BASEDIR=${PWD%/build/*} CCACHE_NOHASHDIR=1 exec ccache "$@"
SCRIPT
chmod +x "$work/cached"
export CC=${CC:-cc} CXX=${CXX:-c++} # otherwise each Python would choose its own compiler
export CCACHE_DIR=${CCACHE_DIR:-$work/ccache}
export CMAKE_C_COMPILER_LAUNCHER=$work/cached CMAKE_CXX_COMPILER_LAUNCHER=$work/cached

# building NAME 'OPTION=VALUE;...' COMMAND...: runs a command that builds the package. The build
# goes in build/NAME, with these CMake options and with warnings as errors.
building() {
  rm -rf "build/$1"
  SKBUILD_BUILD_DIR=build/$1 \
    SKBUILD_CMAKE_DEFINE="FASTQ4_WERROR=ON;pybind11_DIR=$pybind11_dir${2:+;$2}" "${@:3}"
}
