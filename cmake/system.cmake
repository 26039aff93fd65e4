# The static library fastq4_system: what csrc/system/system.h declares, for this system.

get_filename_component(fastq4_csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)
add_library(fastq4_system STATIC)
target_include_directories(fastq4_system PUBLIC ${fastq4_csrc})
set_target_properties(fastq4_system PROPERTIES POSITION_INDEPENDENT_CODE ON
                                               C_VISIBILITY_PRESET hidden)
if(WIN32)
  set(family windows)
else()
  set(family posix)
  find_package(Threads REQUIRED)
  target_link_libraries(fastq4_system PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)
endif()
target_sources(fastq4_system PRIVATE ${fastq4_csrc}/system/${family}.c
                                     ${fastq4_csrc}/system/${family}_cpus.c)
