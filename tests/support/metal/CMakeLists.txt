# Builds the extension module _metal for Linux, linked to the double. rig.py runs this with Clang.
cmake_minimum_required(VERSION 3.18...4.1)
project(fastq4_metal_rig LANGUAGES C CXX OBJCXX)

set(SANITIZER_FLAGS "" CACHE STRING "Options that instrument the code")
set(SANITIZER_LIBRARIES "" CACHE STRING "The runtimes that the process has not preloaded")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_OBJCXX_STANDARD 17)
add_compile_options(-O1 -Wall -Wextra -Wno-unused-parameter -Werror)
# double/objc_runtime.cpp does not support exceptions.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:OBJCXX>:-fobjc-runtime=objfw;-fblocks;-fno-exceptions;-fno-objc-exceptions>")
add_compile_options(${SANITIZER_FLAGS})

add_library(
  metal_double SHARED
  double/buffers.mm
  double/commands.mm
  double/control.cpp
  double/device.mm
  double/foundation.mm
  double/objc_runtime.cpp
  emulator/emulator.cpp
  emulator/loads.cpp)
target_compile_options(metal_double PRIVATE
                       "$<$<COMPILE_LANGUAGE:OBJCXX>:-fobjc-arc;-Wno-deprecated-declarations>")
target_include_directories(metal_double PUBLIC include PRIVATE .)
target_link_libraries(metal_double PRIVATE ${CMAKE_DL_LIBS} ${SANITIZER_LIBRARIES})
set_source_files_properties(emulator/emulator.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_library(misuse SHARED misuse.mm)
target_compile_options(misuse PRIVATE -fobjc-arc -Wno-deprecated-declarations)
target_link_libraries(misuse PRIVATE metal_double)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(../../../cmake/system.cmake)
include(../../../cmake/metal.cmake)
fastq4_add_metal_module()
target_link_libraries(_metal PRIVATE fastq4_system metal_double)
