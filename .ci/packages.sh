# Sourced by .ci/run: each way of getting fastq4, used from a folder that is not the repository.

# runs_the_main_job REQUIREMENT
runs_the_main_job() {
  local home
  home=$(mktemp -d -p "$work")
  python -m venv --without-pip "$home"
  building pip "" pip -q --python "$home/bin/python" install --no-compile "$1"
  (
    cd "$home"
    bin/fastq4 info
    bin/python - <<'PYTHON'
import numpy as np, fastq4

w, x = fastq4.quantize(np.random.randn(1024, 2560)), np.random.randn(2560)
np.testing.assert_allclose(fastq4.q4_matvec(w, x), fastq4.dequantize(w) @ x, atol=2)
assert fastq4.__file__.startswith(np.__file__.partition("numpy")[0])
PYTHON
  )
}

packages() {
  step "A wheel from the sdist, an install from git, and the C library with no Python"
  pip install -q build
  building pip "" python -m build -qq --outdir "$work/dist"
  runs_the_main_job "$work"/dist/*.whl
  runs_the_main_job "git+file://$PWD"

  cmake -G Ninja -S . -B build/c -DFASTQ4_WERROR=ON -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON \
    -DCMAKE_CXX_COMPILER=false --log-level=WARNING
  cmake --build build/c -- --quiet
  cmake --install build/c --prefix "$work/prefix"
  cmake -G Ninja -S examples/c -B "$work/c" -DCMAKE_PREFIX_PATH="$work/prefix" --log-level=WARNING
  cmake --build "$work/c"
  "$work/c/matvec"
}
