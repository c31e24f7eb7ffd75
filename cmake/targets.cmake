set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_library(gradmesh_settings INTERFACE)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH gradmesh_root)
target_include_directories(gradmesh_settings INTERFACE ${gradmesh_root})
# Sizes are signed, as in Protocol Buffers and LibTorch, and get compared with those of containers.
target_compile_options(gradmesh_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-sign-compare;-Wno-missing-field-initializers>")

add_custom_target(programs)

# Each top folder may link its own libraries and those of the folders below it. Tests may link all.
function(gradmesh_check_direction name)
  cmake_path(RELATIVE_PATH CMAKE_CURRENT_SOURCE_DIR BASE_DIRECTORY ${gradmesh_root} OUTPUT_VARIABLE own)
  string(REGEX MATCH "^[a-z]+" own ${own})
  set_property(TARGET ${name} PROPERTY GRADMESH_FOLDER ${own})
  set(allowed ${own} proto common)
  foreach(dependency IN LISTS ARGN)
    if(NOT dependency MATCHES "^gradmesh::")
      continue()
    elseif(NOT TARGET ${dependency})
      message(FATAL_ERROR "${name} may not depend on ${dependency}, which comes after it")
    endif()
    get_property(other TARGET ${dependency} PROPERTY GRADMESH_FOLDER)
    if(NOT own STREQUAL tests AND NOT "${other}" IN_LIST allowed)
      message(FATAL_ERROR "${name} is in ${own}/, and may not depend on ${dependency} of ${other}/")
    endif()
  endforeach()
endfunction()

# gradmesh_library(NAME SOURCES ... DEPENDS ...) makes the static library gradmesh::NAME.
function(gradmesh_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_library(gradmesh_${name} STATIC ${arg_SOURCES})
  add_library(gradmesh::${name} ALIAS gradmesh_${name})
  gradmesh_check_direction(gradmesh_${name} ${arg_DEPENDS})
  target_link_libraries(gradmesh_${name} PUBLIC gradmesh_settings ${arg_DEPENDS})
endfunction()

# gradmesh_program(NAME SOURCES ... DEPENDS ...) makes an installed program.
function(gradmesh_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE gradmesh_settings ${arg_DEPENDS})
  gradmesh_check_direction(${name} ${arg_DEPENDS})
  target_link_options(${name} PRIVATE LINKER:--as-needed)
  add_dependencies(programs ${name})
  install(TARGETS ${name})
endfunction()

# gradmesh_test_program(NAME SOURCES ... DEPENDS ...) makes a program that links GoogleTest.
function(gradmesh_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPENDS} GTest::gmock)
  target_compile_options(${name} PRIVATE -O0)  # This saves build time.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
