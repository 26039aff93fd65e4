# Sourced after .ci/setup.sh: the tools that test the Metal back end without a Mac.

need clang++-19 clang-19
pip install -q ziglang==0.17.1

# Debian has no actionlint.
if ! command -v actionlint >/dev/null; then
  conda "$work/actionlint" actionlint
  ln -s "$work/actionlint/bin/actionlint" "$work/venv/bin/"
fi
