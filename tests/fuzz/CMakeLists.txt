gradmesh_library(fuzz_targets
  SOURCES data_targets.cc job_targets.cc media_targets.cc stored_targets.cc targets.cc
  DEPENDS gradmesh::checkpoint gradmesh::crashing_file_system gradmesh::formats gradmesh::compiler
          gradmesh::media_options absl::log_globals)
target_compile_definitions(gradmesh_fuzz_targets PRIVATE
  GRADMESH_CASES="${PROJECT_SOURCE_DIR}/tests/cases")
target_compile_options(gradmesh_fuzz_targets PRIVATE -O0)  # This saves build time.

gradmesh_test_program(parser_tests
  SOURCES damage_test.cc limits_test.cc round_trip_test.cc
  DEPENDS gradmesh::fuzz_targets GTest::gtest_main)
add_test(NAME Parsers COMMAND parser_tests)

if(GRADMESH_SANITIZERS MATCHES address)
  add_executable(fuzzer fuzzer.cc)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cc)  # This target lets the linter find the file.
endif()
target_link_libraries(fuzzer PRIVATE gradmesh::fuzz_targets)
