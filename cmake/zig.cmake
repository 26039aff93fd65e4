# The toolchain for Windows x86-64, on Windows or from another system: the Clang that comes with
# Zig. Its one package also holds the linker and Windows's headers, so pip can fetch it for a build.
# What it builds needs only the C runtime that is part of Windows.

if(NOT FASTQ4_ZIG)
  find_program(Python_EXECUTABLE NAMES python python3)
  # print() would use Windows's code page, which may lack the letters of the user's name.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import os, ziglang; os.write(1, os.fsencode(ziglang.__path__[0]))"
    OUTPUT_VARIABLE ziglang ENCODING UTF8 ERROR_QUIET)
  find_program(FASTQ4_ZIG zig HINTS ${ziglang})
endif()
if(NOT FASTQ4_ZIG)
  message(FATAL_ERROR "fastq4: building for Windows needs Zig's Clang: pip install ziglang")
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FASTQ4_ZIG)

if(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()
# Without a target, Zig would compile for this machine's own CPU.
set(CMAKE_C_COMPILER ${FASTQ4_ZIG} cc -target x86_64-windows-gnu)
set(CMAKE_CXX_COMPILER ${FASTQ4_ZIG} c++ -target x86_64-windows-gnu)
set(CMAKE_RC_COMPILER ${FASTQ4_ZIG})
set(CMAKE_AR ${FASTQ4_ZIG} CACHE FILEPATH "")
set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_CURRENT_LIST_DIR}/zig_rules.cmake)
# On its first link, Zig compiles the C and C++ runtimes, and again for each optimization level. That
# takes minutes, so CMake's own tests of the compiler must not link.
set(CMAKE_C_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# Unless told not to, Zig writes debugging information, and reserves a register for the frame pointer.
set(CMAKE_C_FLAGS_RELEASE_INIT "-g0 -fomit-frame-pointer")
set(CMAKE_CXX_FLAGS_RELEASE_INIT -g0)
