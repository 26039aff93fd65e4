"""The compiler and the sanitizer flags that build the Metal host, double and shaders on Linux."""

from pathlib import Path

from support.builds import SANITIZED

HERE = Path(__file__).resolve().parent
CLANG = "clang++-19"

# Clang instruments the code, but the process has loaded GCC's sanitizer runtimes. So we leave out
# the checks that those lack, and the one that would need to know about fibers.
SANITIZER_FLAGS = [
    "-g1",
    "-gdwarf-4",
    "-fsanitize=address,undefined",
    "-fno-sanitize=function,vptr",
    "-fno-sanitize-recover=all",
    "-fsanitize-address-use-after-return=never",
] * SANITIZED
