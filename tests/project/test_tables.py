"""Each list that cannot be derived agrees with the table of formats or of instruction sets.

A failure here names what is still missing for a new format or instruction set.
"""

import re

import gguf
import pytest

import fastq4
from fastq4._core.fallbacks import FALLBACKS
from fastq4._core.formats import Scaling, find_format
from fastq4.testing._decoders import _DECODERS
from support import ROOT
from support.cross.runner import EMULATED

FORMATS = [find_format("test", name) for name in fastq4.formats(readable=True)]
each_format = pytest.mark.parametrize("row", FORMATS, ids=lambda row: row.name)


def text(path):
    return (ROOT / path).read_text(encoding="utf-8")


def documented_formats():
    """name: (block, bits) from the table in docs/weights.md. A cell lists one value or one each."""
    table = re.search(r"(?m)^\| Format \| Block .*\n.*\n((?:\|.*\n)+)", text("docs/weights.md"))
    found = {}
    for line in table[1].splitlines():
        names, *cells = line.split("|")[1:4]
        names = re.findall(r"`(\w+)`", names)
        numbers = [re.findall(r"\d+(?:\.\d+)?", cell) for cell in cells]
        for i, name in enumerate(names):
            found[name] = [float(cell[i if len(cell) == len(names) else 0]) for cell in numbers]
    return found


def test_the_docs_list_every_format():
    assert set(documented_formats()) == set(fastq4.formats(readable=True)), (
        "see the table in docs/weights.md"
    )


@each_format
def test_the_docs_give_the_size_of(row):
    bits = pytest.approx(8 * row.block_bytes / row.block_weights, abs=0.005)
    assert documented_formats()[row.name] == [row.block_weights, bits], "see docs/weights.md"


@each_format
def test_there_is_a_reference_decoder_for(row):
    assert row.name in _DECODERS, f"add {row.name} to python/fastq4/testing/_decoders.py"


def test_a_model_of_any_width_can_be_quantized_to(writable_format):
    name = writable_format
    fallback = find_format("test", FALLBACKS.get(name, name))
    assert fallback.block_weights <= 32, f"add {name} to FALLBACKS in _core/fallbacks.py"


@each_format
def test_the_gguf_package_has_the_same_type_id_for(row):
    theirs = gguf.GGMLQuantizationType.__members__.get(row.name.upper())
    if row.scaling is not Scaling.TENSOR:  # only bitnet.cpp's fork has i2_s
        assert row.ggml_type == theirs, f"correct GGML_TYPE in csrc/formats/{row.name}.h"


def test_every_list_of_instruction_sets_is_complete():
    built = set(re.findall(r"(?m)^FQ_INSTRUCTION_SET\((\w+)", text("csrc/runtime/isas.def")))
    lists = {
        "docs/cpus.md": re.findall(r"(?m)^\| `(\w+)` \|", text("docs/cpus.md").split("\n## ")[0]),
        "tests/support/cross/runner.py": ["scalar", "avx2", *(e.split("@")[0] for e in EMULATED)],
    }
    for path, names in lists.items():
        assert set(names) - {"isa"} == built, f"{path} and csrc/runtime/isas.def disagree"
