"""Public names: what `help()` shows for them, and pickles that refer to them."""

import importlib
import inspect
import pickle
import typing

import numpy as np
import pytest

import fastq4
from support import TESTS


def public_callables(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            members = inspect.getmembers(value, inspect.isfunction)
            yield from (member for key, member in members if not key.startswith("_"))
        if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
            yield value


@pytest.mark.parametrize("name", ["fastq4", "fastq4.llm", "fastq4.testing", "fastq4.torch"])
def test_help_shows_a_short_signature_and_a_docstring(name):
    if name == "fastq4.torch":
        pytest.importorskip("torch")
    for value in public_callables(importlib.import_module(name)):
        if value.__module__.startswith("fastq4"):
            signature = inspect.signature(value)
            assert len(str(signature)) < 50 + 30 * len(signature.parameters), value
            assert len(str(signature)) < 600 and inspect.getdoc(value), value


def test_the_fields_of_records_keep_their_types():
    assert typing.get_type_hints(fastq4.Layer)["heads"] is int
    assert list(typing.get_type_hints(fastq4.Q8)) == ["values", "scales"]


def test_pickles_refer_to_functions_by_their_public_names():
    for name in fastq4.__all__:
        assert pickle.dumps(getattr(fastq4, name), 0).startswith(f"cfastq4\n{name}\n".encode())


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 2 wrote the arrays in this pickle")
def test_objects_pickled_by_the_first_release_still_load():
    """The first release wrote the file. Never write it again."""
    stored = pickle.loads((TESTS / "data" / "objects-v1.pickle").read_bytes())
    assert all(value is getattr(fastq4, name) for name, value in stored["names"].items())
    assert stored["profile"].kernels == stored["kernels"] and type(stored["q8"]) is fastq4.Q8
    cache = stored["cache"]
    y = fastq4.full_layer(stored["layer"], stored["x"], cache, precision="float32")
    np.testing.assert_allclose(y, stored["y"], atol=1e-3)
    assert (cache.position, cache.capacity) == (3, 4)
