# Stops the build if a format in formats.def is missing from a GPU back end.
#
# No compiler would notice: Metal compiles its shaders at run time, and Vulkan's SPIR-V is committed.
# Both back ends are checked on every system, so a format added on one cannot break the other.

function(fastq4_check_gpu_formats csrc)
  set(listed ${csrc}/formats/formats.def)
  file(GLOB metal ${csrc}/metal/shaders/*formats.metal)
  set(glsl ${csrc}/vulkan/shaders/formats.glsl)
  set(compiled ${csrc}/vulkan/spirv/formats.txt)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${listed} ${metal} ${glsl}
                                         ${compiled})

  file(READ ${listed} text)
  string(REGEX MATCHALL "\nFQ_FORMAT\\([A-Za-z0-9_]+" formats "${text}")
  list(TRANSFORM formats REPLACE "^.*\\(" "")
  set(metal_source "")
  foreach(path ${metal})
    file(READ ${path} part)
    string(APPEND metal_source "${part}")
  endforeach()
  file(READ ${glsl} glsl_source)

  set(missing "")
  foreach(name ${formats})
    if(NOT metal_source MATCHES "\n(struct ${name} [{:]|DENSE_FORMAT\\(${name},)")
      string(APPEND missing "\n  ${name} has no Metal decoder: "
                            "add `struct ${name}` to csrc/metal/shaders/formats.metal")
    endif()
    if(NOT glsl_source MATCHES "\n +X\\(${name},")
      string(APPEND missing "\n  ${name} has no GLSL decoder: add one, "
                            "and a line of FORMAT_TABLE, to csrc/vulkan/shaders/formats.glsl")
    endif()
  endforeach()

  set(compiled_formats "")
  if(EXISTS ${compiled})
    file(STRINGS ${compiled} compiled_formats)
  endif()
  if(NOT compiled_formats STREQUAL formats)
    string(APPEND missing "\n  the SPIR-V was compiled from another list of formats: "
                          "run `python csrc/vulkan/compile_shaders.py`")
  endif()
  if(missing)
    message(FATAL_ERROR "fastq4: the GPU back ends do not match csrc/formats/formats.def:${missing}")
  endif()
endfunction()

get_filename_component(fastq4_csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)
fastq4_check_gpu_formats(${fastq4_csrc})
