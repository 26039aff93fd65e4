"""Compiles shaders/*.comp to SPIR-V, in spirv/ or in the folder given as an argument.

The result is committed, so that building fastq4 needs no shader compiler.
"""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Debian 12's versions. Others give different bytes, and a test compares the committed bytes.
VERSIONS = {"glslangValidator": "12.0.0", "spirv-opt": "v2023.1"}
# There is no inlining pass, so that a file holds only one copy of each decoder.
PASSES = ["--eliminate-dead-functions", "--ssa-rewrite", "--eliminate-dead-code-aggressive"]
PASSES += ["--merge-blocks", "--strip-debug", "--compact-ids"]


def run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise SystemExit(f"{command[0]} is missing; see .ci/vulkan-tools.sh") from None
    if done.returncode != 0:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def main(folder: Path) -> None:
    for tool, version in VERSIONS.items():
        found = run(tool, "--version").splitlines()[0]
        if version not in found:
            raise SystemExit(f"the shaders are compiled with {tool} {version}, not {found}")
    listed = (HERE.parent / "formats" / "formats.def").read_text("utf-8")
    formats = re.findall(r"(?m)^FQ_FORMAT\((\w+)", listed)
    flags = ["--target-env", "vulkan1.2"]
    flags += [f"-DFORMAT_{name}={code}" for code, name in enumerate(formats)]

    for stale in [*folder.glob("*.spv"), *folder.glob("formats.txt")]:
        stale.unlink()
    for source in sorted(HERE.glob("shaders/*.comp")):
        variants: dict[str, list[str]] = {source.stem: []}
        if '"reductions.glsl"' in source.read_text("utf-8"):
            variants[f"{source.stem}_plain"] = ["-DNO_SUBGROUPS"]
        for name, defines in variants.items():
            path = folder / f"{name}.spv"
            run("glslangValidator", *flags, *defines, source, "-o", path)
            run("spirv-opt", "--target-env=vulkan1.2", *PASSES, path, "-o", path)
            run("spirv-val", "--target-env", "vulkan1.2", path)
    # The SPIR-V has these formats' indices compiled in, so the build checks that they still hold.
    (folder / "formats.txt").write_text("".join(f"{name}\n" for name in formats))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "spirv")
