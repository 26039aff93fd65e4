# Builds the extension module _metal: the Metal host, with the shaders' source embedded.

get_filename_component(fastq4_csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc ABSOLUTE)

# Reads a shader with its #include lines expanded. Metal compiles a string, and cannot open files.
function(fastq4_read_shader name result)
  set(path ${fastq4_csrc}/metal/shaders/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REGEX MATCHALL "#include \"[^\"]+\"" lines "${text}")
  foreach(line ${lines})
    string(REGEX REPLACE "#include \"(.+)\"" "\\1" included "${line}")
    fastq4_read_shader(${included} pasted)
    string(REPLACE "${line}" "${pasted}" text "${text}")
  endforeach()
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# The caller links the module to Metal and Foundation, or to the tests' imitation of them.
function(fastq4_add_metal_module)
  set(table "")
  foreach(module products attention elementwise)
    fastq4_read_shader(${module}.metal source)
    string(APPEND table "{\"${module}\", R\"shader(${source})shader\"},\n")
  endforeach()
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(WRITE ${generated}/next.inc "${table}")
  configure_file(${generated}/next.inc ${generated}/metal_shaders.inc COPYONLY) # only if it changed

  pybind11_add_module(_metal NO_EXTRAS ${fastq4_csrc}/bindings/gpu.cpp ${fastq4_csrc}/metal/host.mm)
  set_target_properties(_metal PROPERTIES OBJCXX_STANDARD 17 OBJCXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(_metal PRIVATE FQ_GPU_MODULE=_metal)
  target_compile_options(_metal PRIVATE $<$<COMPILE_LANGUAGE:OBJCXX>:-fobjc-arc>)
  target_include_directories(_metal PRIVATE ${fastq4_csrc} ${generated})
endfunction()
