"""Estimates the speed of the Q4_0 batch kernel on other CPUs, with llvm-mca's models of them.

For each instruction set, it compiles the kernel, takes the tile's inner loop, and compares its
modelled cycles with those of a loop of nothing but dot-product instructions. Nothing is timed.
It needs the Debian packages clang-19, llvm-19 and libc6-dev-arm64-cross.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent.parent / "csrc"
_ITERATIONS = 200
_INT16_ISAS = ("avx2", "avx512", "neon")
_VECTOR_ON_STACK = r"%rsp.*%[xyz]mm|%[xyz]mm.*%rsp|\bq\d.*\[(sp|x29)"


class Target(NamedTuple):
    triple: str
    flags: str
    mnemonic: str  # a pattern that matches the dot-product instruction
    instruction: str  # that instruction in full, with {} for the number of its accumulator
    multiply_adds: int  # in one instruction
    cpus: tuple[str, ...]


_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
TARGETS = {
    "avx2": Target(
        _X86, _AVX2, "vpmaddubsw",
        "vpmaddubsw %ymm14, %ymm14, %ymm15; vpaddw %ymm15, %ymm{0}, %ymm{0}", 32,
        ("skylake-avx512", "znver3"),
    ),
    "avxvnni": Target(
        _X86, f"{_AVX2} -mavxvnni", "vpdpbusd", "{{vex}} vpdpbusd %ymm14, %ymm15, %ymm{}", 32,
        ("sapphirerapids", "alderlake"),
    ),
    "avx512": Target(
        _X86, _AVX512, "vpmaddubsw",
        "vpmaddubsw %zmm14, %zmm15, %zmm16; vpaddw %zmm16, %zmm{0}, %zmm{0}", 64,
        ("skylake-avx512",),
    ),
    "avx512vnni": Target(
        _X86, f"{_AVX512} -mavx512vnni", "vpdpbusd", "vpdpbusd %zmm14, %zmm15, %zmm{}", 64,
        ("icelake-server", "sapphirerapids"),
    ),
    "neon": Target(
        _ARM, "-march=armv8-a", "sm(lal|ull)", "smlal v{}.8h, v14.8b, v15.8b", 8, ("cortex-a72",)
    ),
    "dotprod": Target(
        _ARM, "-march=armv8.2-a+dotprod", "sdot", "sdot v{}.4s, v14.16b, v15.4b[0]", 16,
        ("apple-m2", "neoverse-v1", "neoverse-v2"),
    ),
    "i8mm": Target(
        _ARM, "-march=armv8.2-a+dotprod+i8mm", "smmla", "smmla v{}.4s, v14.16b, v15.16b", 32,
        ("apple-m2", "neoverse-v1", "neoverse-v2"),
    ),
}  # fmt: skip


def _run(command: str, text: str = "") -> str:
    return subprocess.run(
        command.split(), input=text, text=True, check=True, stdout=subprocess.PIPE, cwd=SOURCES
    ).stdout


def _inner_loops(assembly: str, kernel: str, mnemonic: str) -> Iterator[list[str]]:
    """Yields the instructions of a function's innermost loops of dot products."""
    function = re.search(rf"^{kernel}:.*?\.size", assembly, re.DOTALL | re.MULTILINE)
    assert function is not None
    lines = [line.split("//")[0].split("# ")[0].strip() for line in function[0].splitlines()]
    previous_end = 0
    for end, line in enumerate(lines):
        label = re.search(r"\.L\w+$", line)
        if label and f"{label[0]}:" in lines[previous_end:end]:
            body = lines[lines.index(f"{label[0]}:") : end]
            if _count(mnemonic, body):
                previous_end = end
                yield [each for each in body if not re.search(r"^$|^[.#]|\.L\w+$", each)]


def _cycles(target: Target, cpu: str, lines: list[str]) -> float:
    model = f"llvm-mca-19 -mtriple={target.triple} -mcpu={cpu} -iterations={_ITERATIONS}"
    found = re.search(r"Total Cycles:\s+(\d+)", _run(model, "\n".join(lines) + "\n"))
    assert found is not None
    return int(found[1]) / _ITERATIONS


def _tile_loop(isa: str, target: Target, uses_gcc: bool) -> tuple[int, list[str]]:
    """Finds the loop of the largest tile, and returns its number of dot products and the loop."""
    compiler = f"clang-19 --target={target.triple}"
    if uses_gcc:
        compiler = f"{target.triple}-gcc -fno-schedule-insns"
    assembly = _run(
        f"{compiler} -O3 -ffp-contract=off -fno-math-errno -w {target.flags} -I. "
        f"-DFQ_ISA={isa} -S cpu/tiled_kernels.c -o -"
    )
    kernel = "multiply_plain" if isa in _INT16_ISAS else "multiply_folded"  # for Q4_0's kind
    loops = _inner_loops(assembly, kernel, target.mnemonic)
    loop = max(loops, key=lambda each: (_count(target.mnemonic, each), len(each)))
    return _count(target.mnemonic, loop), loop


def _count(pattern: str, lines: list[str]) -> int:
    return sum(bool(re.search(pattern, line)) for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gcc", action="store_true", help="compile with GCC instead of Clang")
    uses_gcc = parser.parse_args().gcc
    print("isa         model            vector spills  multiply-adds a cycle  of peak")
    for isa, target in TARGETS.items():
        dots, loop = _tile_loop(isa, target, uses_gcc)
        spills = _count(_VECTOR_ON_STACK, loop)
        bare = [target.instruction.format(register) for register in range(14)]
        for cpu in target.cpus:
            rate, peak = dots / _cycles(target, cpu, loop), len(bare) / _cycles(target, cpu, bare)
            speed = rate * target.multiply_adds
            print(f"{isa:11} {cpu:15} {spills:14} {speed:22.1f} {rate / peak:8.0%}")


if __name__ == "__main__":
    main()
