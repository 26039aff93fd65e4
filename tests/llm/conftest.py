"""Fixtures for the tests of `fastq4.llm`: a tiny model's folder, and the loaded model."""

import pytest

from fastq4 import llm
from support.tiny_models import (
    tiny,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny("llama").write_folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return llm.load(folder, format="q4_0")
