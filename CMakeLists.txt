# The C library. Under pip, which sets SKBUILD, the Python package's extension modules too.
cmake_minimum_required(VERSION 3.18...4.1)

file(STRINGS pyproject.toml fastq4_release REGEX "^version = ")
string(REGEX REPLACE ".*\"(.+)\"" "\\1" fastq4_release "${fastq4_release}")
string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" fastq4_number "${fastq4_release}")
if(CMAKE_HOST_WIN32 AND NOT CMAKE_TOOLCHAIN_FILE AND NOT CMAKE_C_COMPILER)
  set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_LIST_DIR}/cmake/zig.cmake)
endif()
project(fastq4 VERSION ${fastq4_number} LANGUAGES C)

include(cmake/core.cmake)
include(cmake/library.cmake)
if(SKBUILD)
  include(cmake/python.cmake)
endif()
