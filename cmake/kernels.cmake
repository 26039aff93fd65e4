# Compiles the CPU kernels: one object file for each pair of an instruction set and a format, with
# that set's compiler flags.

set(format_list ${fastq4_root}/csrc/formats/formats.def)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${format_list})
file(STRINGS ${format_list} FASTQ4_FORMATS REGEX "^FQ_FORMAT")
list(TRANSFORM FASTQ4_FORMATS REPLACE "^FQ_FORMAT\\((.*)\\)$" "\\1")

# fastq4_add_isa(NAME FLAGS...) adds the kernels of csrc/cpu/isa/NAME.h to fastq4_core. If the
# toolchain cannot compile them, they are left out with a warning (an error with FASTQ4_WERROR).
# FASTQ4_FLAGS_FOR_<NAME>, if it is set, replaces the flags.
function(fastq4_add_isa isa)
  set(flags ${ARGN})
  if(DEFINED FASTQ4_FLAGS_FOR_${isa})
    set(flags ${FASTQ4_FLAGS_FOR_${isa}})
  endif()
  set(is_built TRUE)
  if(FASTQ4_ISAS AND NOT isa IN_LIST FASTQ4_ISAS)
    set(is_built FALSE)
  elseif(NOT isa STREQUAL scalar)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    try_compile(
      can_build_${isa} ${PROJECT_BINARY_DIR}/probe ${fastq4_root}/cmake/probe_isa.c
      CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${fastq4_root}/csrc # -I would break at a space
      COMPILE_DEFINITIONS ${flags} -DFQ_ISA=${isa})
    if(NOT can_build_${isa})
      set(is_built FALSE)
      list(JOIN flags " " shown)
      set(severity WARNING)
      if(FASTQ4_WERROR)
        set(severity FATAL_ERROR)
      endif()
      message(${severity} "fastq4: leaving out the ${isa} kernels: "
                          "this compiler or assembler cannot build them with '${shown}'")
    endif()
  endif()
  set(table NULL)
  if(is_built)
    set(table "&fq_kernels_${isa}_common")
  endif()
  target_compile_definitions(fastq4_core PRIVATE FQ_KERNELS_OF_${isa}=${table})
  if(NOT is_built)
    return()
  endif()

  foreach(part common tiled ${FASTQ4_FORMATS})
    set(target fastq4_${isa}_${part})
    if(part MATCHES "^(common|tiled)$")
      add_library(${target} OBJECT ${fastq4_root}/csrc/cpu/${part}_kernels.c)
    else()
      add_library(${target} OBJECT ${fastq4_root}/csrc/cpu/format_kernels.c)
      target_compile_definitions(${target} PRIVATE FQ_FORMAT_NAME=${part})
    endif()
    if(NOT ${isa}_${part} MATCHES "^(${FASTQ4_SANITIZED_KERNELS})$")
      set_target_properties(${target} PROPERTIES FASTQ4_UNSANITIZED ON)
    endif()
    target_compile_definitions(${target} PRIVATE FQ_ISA=${isa})
    # SIMD values are passed only within one object file, so warnings about their ABI do not apply.
    target_compile_options(${target} PRIVATE ${flags} -Wno-psabi)
    # On Arm, GCC's scheduling pass before register allocation makes the tiles spill.
    target_compile_options(${target} PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
    target_sources(fastq4_core PRIVATE $<TARGET_OBJECTS:${target}>)
  endforeach()
endfunction()
