find_package(GTest CONFIG REQUIRED)

function(gradmesh_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_DEPENDS} GTest::gmock)
  target_compile_options(${name} PRIVATE -O0)  # For build time.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

gradmesh_test_program(unit_tests
  SOURCES unit/coordinator_test.cc
          unit/job_file_test.cc
          unit/kernels_test.cc
          unit/layout_test.cc
          unit/planner_test.cc
          unit/state_machine_test.cc
          unit/storage_test.cc
  DEPENDS gradmesh::coordinator gradmesh::kernels gradmesh::process GTest::gtest_main)
target_compile_options(unit_tests PRIVATE -ffp-contract=off)
include(GoogleTest)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)

function(gradmesh_mpi_test name ranks program)
  add_test(NAME ${name}
    COMMAND ${GRADMESH_MPIRUN} --allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none
            --mca pml ob1 --mca btl self,sm --mca mpi_yield_when_idle 1
            -n ${ranks} $<TARGET_FILE:${program}>)
endfunction()

gradmesh_test_program(communicator_tests SOURCES unit/communicator_test.cc DEPENDS gradmesh::comm)
foreach(ranks 1 2 5)
  gradmesh_mpi_test(Communicator.Mpi.On${ranks}Ranks ${ranks} communicator_tests)
endforeach()

gradmesh_test_program(property_tests
  SOURCES property/any_layout_test.cc property/random_job.cc
  DEPENDS gradmesh::decisions gradmesh::process gradmesh::rank)
gradmesh_mpi_test(AnyLayout.AgreesWithOneRank 6 property_tests)
