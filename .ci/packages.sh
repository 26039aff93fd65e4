# Sourced by .ci/run. It tests each way to install fastq4, from outside the repository.

# install_and_multiply REQUIREMENT: installs it in a new environment, and checks one product.
install_and_multiply() {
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

python_packages() {
  step "A wheel from the sdist, and an install from git"
  building pip "" python -m build -qq --outdir "$work/dist"
  install_and_multiply "$work"/dist/*.whl
  install_and_multiply "git+file://$PWD"
}

c_library() {
  step "The C library, without Python or C++, and a program that links to it"
  rm -rf build/c
  cmake -G Ninja -S . -B build/c -DFASTQ4_WERROR=ON -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON \
    -DCMAKE_CXX_COMPILER=false --log-level=WARNING
  cmake --build build/c -- --quiet
  cmake --install build/c --prefix "$work/prefix"
  cmake -G Ninja -S examples/c -B "$work/c" -DCMAKE_PREFIX_PATH="$work/prefix" --log-level=WARNING
  cmake --build "$work/c"
  "$work/c/matvec"
}
