# Builds the extension module. pip runs this file through scikit-build-core.
cmake_minimum_required(VERSION 3.18...4.1)
project(greedy LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(fastq4 0.1 REQUIRED) # scikit-build-core searches site-packages
python_add_library(_greedy MODULE WITH_SOABI greedy.c)
target_link_libraries(_greedy PRIVATE fastq4::fastq4)
install(TARGETS _greedy LIBRARY DESTINATION greedy)
