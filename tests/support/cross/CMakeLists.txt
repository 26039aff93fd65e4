# Builds runner.c with the whole core: for Arm, or for x86 with SIMDe in place of VNNI and AVX-512.
cmake_minimum_required(VERSION 3.18...4.1)
project(fastq4_runner LANGUAGES C)

if(NOT CMAKE_CROSSCOMPILING)
  foreach(isa avxvnni avx512 avx512vnni)
    set(FASTQ4_FLAGS_FOR_${isa} -mavx2 -mfma -mf16c -I${PROJECT_SOURCE_DIR}/simde)
  endforeach()
endif()
set(FASTQ4_LEAVE_OUT_SCALAR ON) # the ordinary tests run it natively

if(QUICK) # needs Clang
  # Forced inlining and the unrolling that follows it take most of the compile time. Without them
  # the same intrinsics run on the same values, only more slowly.
  add_compile_options(-Dalways_inline=unused -Wno-pass-failed)
  # Each function sets a flag when it is entered. runner.c reads the flags of the kernels.
  add_compile_options(-fsanitize-coverage=func,inline-bool-flag,pc-table)
endif()

include(../../../cmake/core.cmake)
if(NOT CMAKE_CROSSCOMPILING) # parsing SIMDe would take as long as compiling the kernels
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    if(target MATCHES "^fastq4_avx[^_]*_common$")
      target_precompile_headers(${target} PRIVATE <immintrin.h>)
    elseif(target MATCHES "^(fastq4_avx[^_]*)_")
      target_precompile_headers(${target} REUSE_FROM ${CMAKE_MATCH_1}_common)
    endif()
  endforeach()
endif()
add_executable(runner runner.c)
target_link_libraries(runner PRIVATE fastq4_core -static)
