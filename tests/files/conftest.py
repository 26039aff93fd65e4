"""A model folder with an awkward name, and the place of its weights."""

import pytest


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mon modèle [4]").mkdir()
    return tmp_path / "mon modèle [4]"


@pytest.fixture
def path(folder):
    return folder / "model.safetensors"
