# Builds the extension module _vulkan: the Vulkan host, with the SPIR-V embedded. It links to no
# Vulkan library, and Khronos's header is generated from the Python package vulkan-object.

get_filename_component(fastq4_csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)

function(fastq4_embed_spirv path)
  file(GLOB files CONFIGURE_DEPENDS ${fastq4_csrc}/vulkan/spirv/*.spv)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(arrays "")
  set(table "")
  foreach(file ${files})
    get_filename_component(name ${file} NAME_WE)
    file(READ ${file} bytes HEX)
    string(REGEX REPLACE "(..)(..)(..)(..)" "0x\\4\\3\\2\\1," words "${bytes}")
    string(APPEND arrays "const uint32_t ${name}_words[] = {${words}};\n")
    string(APPEND table "{\"${name}\", ${name}_words, sizeof ${name}_words},\n")
  endforeach()
  file(WRITE ${path}.next "${arrays}const Embedded EMBEDDED[] = {\n${table}};\n")
  configure_file(${path}.next ${path} COPYONLY) # only if it changed
endfunction()

function(fastq4_add_vulkan_module)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  fastq4_embed_spirv(${generated}/vulkan_shaders.inc)
  add_custom_command(
    OUTPUT ${generated}/vulkan_core.h
    COMMAND ${Python_EXECUTABLE} ${fastq4_csrc}/vulkan/make_header.py ${generated}
    DEPENDS ${fastq4_csrc}/vulkan/make_header.py
    VERBATIM)

  set(host api commands device memory pipelines)
  list(TRANSFORM host REPLACE ".+" "${fastq4_csrc}/vulkan/\\0.cpp")
  pybind11_add_module(_vulkan NO_EXTRAS ${fastq4_csrc}/bindings/gpu.cpp ${host}
                      ${generated}/vulkan_core.h)
  target_compile_features(_vulkan PRIVATE cxx_std_17)
  target_compile_definitions(_vulkan PRIVATE FQ_GPU_MODULE=_vulkan)
  # Fields left out of Vulkan's structs are meant to be zero. -O1 builds faster, and none of this
  # code is hot.
  target_compile_options(_vulkan PRIVATE -Wno-missing-field-initializers -O1)
  target_include_directories(_vulkan PRIVATE ${fastq4_csrc})
  target_include_directories(_vulkan SYSTEM PRIVATE ${generated})
endfunction()
