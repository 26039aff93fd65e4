# The shared library fastq4::fastq4, its header, and the files for find_package(fastq4).

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  set(CMAKE_INSTALL_BINDIR .) # Windows looks for the DLL beside the module that needs it
  set(namelink NAMELINK_SKIP) # a wheel would store the symlink as a second copy of the library
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Exports only the symbols that match `pattern`. Hidden visibility is not enough, because
# instantiations of the C++ standard library's templates ignore it.
function(fastq4_export_only target pattern)
  if(APPLE)
    target_link_options(${target} PRIVATE "LINKER:-exported_symbol,_${pattern}")
  elseif(NOT WIN32) # where only what is marked dllexport is exported
    set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.exports)
    file(GENERATE OUTPUT ${script} CONTENT "{ global: ${pattern}; local: *; };\n")
    target_link_options(${target} PRIVATE "LINKER:--version-script=${script}")
  endif()
endfunction()

add_library(fastq4 SHARED csrc/api/errors.c csrc/api/library.c csrc/api/operations.c
                          csrc/api/settings.c csrc/api/tensor.c)
add_library(fastq4::fastq4 ALIAS fastq4)
set_target_properties(fastq4 PROPERTIES SOVERSION 1) # the API only grows, so this never changes
# Both Microsoft's linker and MinGW's find an import library of this name.
set_target_properties(fastq4 PROPERTIES IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
target_compile_definitions(fastq4 PRIVATE FQ_VERSION="${fastq4_release}" FASTQ4_BUILDING_LIBRARY)
target_include_directories(fastq4 PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fastq4 PRIVATE fastq4_core)
fastq4_export_only(fastq4 "fastq4_*")

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fastq4)
install(TARGETS fastq4 EXPORT fastq4 LIBRARY ${namelink})
install(FILES csrc/include/fastq4.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT fastq4 NAMESPACE fastq4:: FILE fastq4Config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(fastq4ConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/fastq4ConfigVersion.cmake DESTINATION ${package_folder})
