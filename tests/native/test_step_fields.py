"""The Python classes of steps are checked against the C structs on import."""

import runpy

import pytest

from fastq4._core import _fastq4


@pytest.mark.parametrize(
    ("struct", "fields", "message"),
    [
        ("arg_min", ("x",), r"ArgMin with the fields \('x',\).*fq_arg_min, but there is none"),
        ("scale", ("x", "y", "factor", "size"), r"fq_scale, but it has \('x', 'factor', 'y',"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_missing_or_different_class_is_named(struct, fields, message, monkeypatch):
    monkeypatch.setitem(_fastq4.FIELDS, struct, fields)
    with pytest.raises(ImportError, match=message):
        runpy.run_module("fastq4._core.primitives")
