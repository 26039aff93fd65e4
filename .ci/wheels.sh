#!/usr/bin/env bash
# Builds Linux's wheels to their manylinux tag, into dist/. On the oldest and the newest supported
# Python, it tests a wheel and the sdist, each in a new environment outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/functions.sh
need ccache ccache
install_needed
pip install -q auditwheel patchelf
source_folder=$PWD

# The tag names the oldest glibc that the wheel runs on, so the compiler needs that glibc's files.
# This compiler's libstdc++ is newer than the tag allows, so it is linked in. libgcc must not be:
# with a second unwinder, a daemon thread that Python ends at exit aborts the process.
tag=manylinux_2_28_x86_64
conda "$work/compiler" gxx_linux-64=14 sysroot_linux-64=2.28
export CC=$work/compiler/bin/x86_64-conda-linux-gnu-gcc CXX=$work/compiler/bin/x86_64-conda-linux-gnu-g++
export LDFLAGS="-static-libstdc++"

# install_and_test PYTHON FILE
install_and_test() {
  local home
  home=$(mktemp -d -p "$work")
  "$1" -m venv "$home"
  cd "$home"
  building wheel "" bin/pip install -q --no-compile "$2" hypothesis ml_dtypes pytest pytest-xdist
  bin/fastq4 info
  bin/pytest -q -p no:cacheprovider "$source_folder"/tests/native/test_{c_api,processes}.py
  cd "$source_folder"
}

python -m build -qq --sdist --outdir "$work/sdist"
for version in 3.10 3.15; do
  step "Python $version"
  conda "$work/$version" "python=$version" pip
  python=$work/$version/bin/python
  building wheel "" "$python" -m pip wheel -q --no-deps -w "$work/built-$version" "$work"/sdist/*
  auditwheel repair --plat $tag --only-plat -w "$work/repaired-$version" "$work/built-$version"/*
  auditwheel show "$work/repaired-$version"/*
  install_and_test "$python" "$work/repaired-$version"/*
  install_and_test "$python" "$work"/sdist/*
  mkdir -p dist && cp "$work/repaired-$version"/* dist/
done

step "The llm extra alone, whose versions transformers does not hold back"
"$work/3.10/bin/python" -m pip install -q "$(echo "$work"/repaired-3.10/*)[llm]"
"$work/3.10/bin/fastq4" generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
  --max-tokens 16 | grep Paris

step "Passed"
