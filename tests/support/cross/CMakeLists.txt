# The runner: the whole core, for Arm under qemu, or with SIMDe in place of the VNNI sets.
cmake_minimum_required(VERSION 3.18...4.1)
project(fastq4_runner LANGUAGES C)

if(NOT CMAKE_CROSSCOMPILING)
  foreach(isa avxvnni avx512vnni)
    set(FASTQ4_FLAGS_FOR_${isa} -mavx2 -mfma -mf16c -I${PROJECT_SOURCE_DIR}/simde)
  endforeach()
endif()
set(FASTQ4_LEAVE_OUT_SCALAR ON) # the ordinary tests run it natively
if(SAMPLED)
  set(FASTQ4_FORMATS ${SAMPLED})
endif()

include(../../../cmake/core.cmake)
add_executable(runner runner.c)
target_link_libraries(runner PRIVATE fastq4_core -static)
if(SAMPLED) # the kernel tables then hold null for the other formats
  target_link_options(runner PRIVATE LINKER:--unresolved-symbols=ignore-all)
endif()
