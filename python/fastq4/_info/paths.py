"""The paths of the C library's header and CMake files, for building against it."""

import os

from .._core import _fastq4

# An editable install keeps these with the extension, away from the Python files.
_INSTALLED = os.path.dirname(os.path.abspath(_fastq4.__file__))


def get_include() -> str:
    """The folder that holds `fastq4.h`."""
    return os.path.join(_INSTALLED, "include")


def get_cmake_dir() -> str:
    """The folder to pass as `fastq4_DIR`, for `find_package(fastq4)`."""
    return os.path.join(_INSTALLED, "lib", "cmake", "fastq4")
