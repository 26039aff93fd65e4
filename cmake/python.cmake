# The Python package's extension modules.

enable_language(CXX)
if(NOT CMAKE_CROSSCOMPILING)
  set(interpreter Interpreter)
endif()
find_package(Python REQUIRED COMPONENTS ${interpreter} Development.Module)
find_package(pybind11 CONFIG REQUIRED)

function(fastq4_install_module target)
  target_link_libraries(${target} PRIVATE fastq4_system)
  if(WIN32) # without it, some versions of Python's headers assume 32 bits unless the compiler is MSVC
    target_compile_definitions(${target} PRIVATE MS_WIN64=)
  endif()
  fastq4_export_only(${target} PyInit_${target})
  install(TARGETS ${target} LIBRARY DESTINATION .)
endfunction()

pybind11_add_module(_fastq4 NO_EXTRAS csrc/bindings/dlpack.cpp csrc/bindings/module.cpp
                    csrc/bindings/recycling.cpp csrc/bindings/steps.cpp)
target_compile_definitions(_fastq4 PRIVATE FQ_VERSION="${fastq4_release}")
target_link_libraries(_fastq4 PRIVATE fastq4)
fastq4_install_module(_fastq4)

if(FASTQ4_ZIG) # it links in parts of its own runtime and of MinGW's, whose licences ask for a notice
  get_filename_component(zig_folder ${FASTQ4_ZIG} DIRECTORY)
  set(licenses DESTINATION ${SKBUILD_METADATA_DIR}/licenses OPTIONAL)
  install(FILES ${zig_folder}/LICENSE RENAME zig.txt ${licenses})
  install(FILES ${zig_folder}/lib/libc/mingw/COPYING RENAME mingw-w64.txt ${licenses})
endif()

include(cmake/gpu_formats.cmake)
if(APPLE)
  set_target_properties(_fastq4 PROPERTIES INSTALL_RPATH "@loader_path/lib")
  enable_language(OBJCXX)
  include(cmake/metal.cmake)
  fastq4_add_metal_module()
  # Metal gives a command-line program a default device only if it links CoreGraphics.
  target_link_libraries(_metal PRIVATE "-framework Metal" "-framework Foundation"
                                       "-framework CoreGraphics")
  fastq4_install_module(_metal)
else()
  if(NOT WIN32)
    set_target_properties(_fastq4 PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
    # Use RPATH, not RUNPATH: it is searched before LD_LIBRARY_PATH, which may hold another release.
    target_link_options(_fastq4 PRIVATE "LINKER:--disable-new-dtags")
  endif()
  include(cmake/vulkan.cmake)
  fastq4_add_vulkan_module()
  fastq4_install_module(_vulkan)
endif()
