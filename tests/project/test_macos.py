"""What can be checked elsewhere about the tests' setup for a Mac."""

import sys
import warnings
from types import SimpleNamespace

import pytest

from support import macos


def test_only_the_spurious_warnings_of_matmul_are_ignored_on_a_mac(monkeypatch):
    monkeypatch.setattr(macos, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    macos.pytest_configure(SimpleNamespace(addinivalue_line=lambda _, f: warnings._setoption(f)))
    warnings.warn("divide by zero encountered in matmul", RuntimeWarning, stacklevel=1)
    with pytest.raises(RuntimeWarning):
        warnings.warn("divide by zero encountered in divide", RuntimeWarning, stacklevel=1)
