# The static library fastq4_core: the runtime and the CPU kernels.

option(FASTQ4_WERROR "Treat compiler warnings as errors" OFF)
set(FASTQ4_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(FASTQ4_SANITIZED_KERNELS ".*" CACHE STRING "Regex of kernels to sanitize, such as avx2_q4_0")
set(FASTQ4_ISAS "" CACHE STRING "Build only these instruction sets and scalar: avx2,avxvnni")
string(REPLACE "," ";" FASTQ4_ISAS "${FASTQ4_ISAS}")

# The kernels' flags belong to one architecture, and a universal build would apply them to both.
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "fastq4: build for one architecture at a time, not for "
                      "${CMAKE_OSX_ARCHITECTURES}: set ARCHFLAGS to \"-arch arm64\" or "
                      "\"-arch x86_64\". delocate-merge can join the two wheels.")
endif()

# MSVC cannot compile the kernels' vector types, and GCC for Windows does not align the stack for
# AVX, so its kernels would crash.
if(WIN32 AND (MSVC OR NOT CMAKE_C_COMPILER_ID STREQUAL Clang))
  message(FATAL_ERROR "fastq4: on Windows, ${CMAKE_C_COMPILER} cannot build the kernels. Run "
                      "`pip install ziglang ninja`, and configure a new folder with -G Ninja and "
                      "without choosing a compiler. Any compiler can use the library that it builds.")
endif()

# Default to Release, because unoptimized kernels are too slow to use.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND NOT CMAKE_C_FLAGS MATCHES "-O")
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
get_filename_component(fastq4_root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
include_directories(${fastq4_root}/csrc)

# -ffp-contract=off stops the compiler from fusing a * b + c in some loops and not in others,
# which would make results depend on the kernel that ran.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-unused-parameter
                    $<$<COMPILE_LANGUAGE:C>:-Wno-missing-field-initializers>)
if(FASTQ4_WERROR)
  add_compile_options(-Werror)
endif()
if(FASTQ4_SANITIZE)
  set(checks -fsanitize=${FASTQ4_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -DFQ_SANITIZED)
  add_compile_options("$<$<NOT:$<BOOL:$<TARGET_PROPERTY:FASTQ4_UNSANITIZED>>>:${checks}>")
  add_link_options(-fsanitize=${FASTQ4_SANITIZE})
endif()

include(${CMAKE_CURRENT_LIST_DIR}/system.cmake)
set(runtime context isa machine_limits pool program ops/attention ops/calibration ops/combine
            ops/elementwise ops/float_rows ops/layouts ops/matvec ops/products ops/rows ops/top_k
            ops/vecmat ops/weights)
list(TRANSFORM runtime REPLACE ".+" "${fastq4_root}/csrc/runtime/\\0.c")
add_library(fastq4_core STATIC ${runtime})
target_link_libraries(fastq4_core PUBLIC fastq4_system)

include(${CMAKE_CURRENT_LIST_DIR}/kernels.cmake)
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(FASTQ4_ISAS AND NOT FASTQ4_LEAVE_OUT_SCALAR)
  list(APPEND FASTQ4_ISAS scalar)
endif()
set(architectures any)
if(processor MATCHES "x86_64|AMD64|amd64")
  list(APPEND architectures x86_64)
endif()
if(processor MATCHES "aarch64|arm64")
  list(APPEND architectures aarch64)
endif()

set(isa_list ${fastq4_root}/csrc/runtime/isas.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${isa_list})
file(STRINGS ${isa_list} isa_lines REGEX "^FQ_INSTRUCTION_SET")
foreach(line IN LISTS isa_lines)
  if(NOT line MATCHES "^FQ_INSTRUCTION_SET\\(([a-z0-9_]+), ([a-z0-9_]+), \"(.*)\"\\)$")
    message(FATAL_ERROR "fastq4: cannot parse this line of ${isa_list}: ${line}")
  endif()
  if(CMAKE_MATCH_2 IN_LIST architectures)
    separate_arguments(isa_flags UNIX_COMMAND "${CMAKE_MATCH_3}")
    fastq4_add_isa(${CMAKE_MATCH_1} ${isa_flags})
  endif()
endforeach()
