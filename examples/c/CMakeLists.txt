# Builds the example against the library inside the Python package:
# cmake -S . -B build -Dfastq4_DIR="$(python -c 'import fastq4; print(fastq4.get_cmake_dir())')"
# cmake --build build && build/matvec
cmake_minimum_required(VERSION 3.18...4.1)
project(matvec LANGUAGES C)

find_package(fastq4 0.1 REQUIRED)
add_executable(matvec matvec.c)
target_link_libraries(matvec PRIVATE fastq4::fastq4)
if(WIN32) # it has no rpath, so the DLL goes beside the program
  add_custom_command(TARGET matvec POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy
                     $<TARGET_FILE:fastq4::fastq4> $<TARGET_FILE_DIR:matvec>)
else()
  target_link_libraries(matvec PRIVATE m)
endif()
