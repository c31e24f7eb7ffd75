find_package(GTest CONFIG REQUIRED)

if(GRADMESH_CUDA)
  add_subdirectory(gpu)
  return()  # The other tests would be the same as in a build for CPUs.
endif()

add_subdirectory(doubles)
add_subdirectory(fuzz)

gradmesh_test_program(unit_tests
  SOURCES unit/checkpoint_test.cc
          unit/cgroup_test.cc
          unit/coordinator/coordinator_test.cc
          unit/coordinator/late_answers_test.cc
          unit/job_file_test.cc
          unit/coordinator/last_gpus_test.cc
          unit/launch_test.cc
          unit/layout_test.cc
          unit/operator_registry_test.cc
          unit/planner_test.cc
          unit/report_budget_test.cc
          unit/coordinator/placement_test.cc
          unit/socket_owner_test.cc
          unit/coordinator/state_machine_test.cc
          unit/coordinator/task_pool_test.cc
          unit/storage_test.cc
  DEPENDS gradmesh::coordinator gradmesh::crashing_file_system gradmesh::daemon GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST)

# CTest runs this suite on disks, and pytest on S3. It is built beside the doubles' gradmesh-s3.so.
gradmesh_test_program(storage_tests
  SOURCES conformance/checkpoint_suite.cc conformance/file_system_suite.cc conformance/store_test.cc
  DEPENDS gradmesh::checkpoint gradmesh::nfs_client GTest::gtest_main)
set_target_properties(storage_tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/doubles)
add_dependencies(doubles storage_tests)
add_test(NAME Storage.OnDiskAndNfs COMMAND storage_tests)

gradmesh_test_program(nccl_log_tests
  SOURCES unit/nccl_log_test.cc
  DEPENDS gradmesh::nccl_log gradmesh::process GTest::gtest_main)
gtest_discover_tests(nccl_log_tests DISCOVERY_MODE PRE_TEST)

gradmesh_test_program(prepared_data_tests
  SOURCES unit/prepared_data_test.cc
  DEPENDS gradmesh::columns GTest::gtest_main)
gtest_discover_tests(prepared_data_tests DISCOVERY_MODE PRE_TEST)
gradmesh_test_program(upload_tests
  SOURCES unit/coordinator/uploads_test.cc unit/coordinator/job_folder_test.cc unit/job_file_system_test.cc
  DEPENDS gradmesh::coordinator gradmesh::process GTest::gtest_main)
gtest_discover_tests(upload_tests DISCOVERY_MODE PRE_TEST)
gradmesh_test_program(timing_tests
  SOURCES unit/checkpoint_schedule_test.cc unit/coordinator/lost_workers_test.cc
          unit/freeze_detector_test.cc
  DEPENDS gradmesh::checkpoint_schedule gradmesh::decisions gradmesh::freeze_detector
          GTest::gtest_main)
gtest_discover_tests(timing_tests DISCOVERY_MODE PRE_TEST)

gradmesh_test_program(kernel_tests
  SOURCES unit/attention_test.cc unit/deferred_steps_test.cc unit/image_kernels_test.cc
          unit/kernels_test.cc unit/lstm_test.cc unit/row_program_test.cc
  DEPENDS gradmesh::kernels GTest::gtest_main)
target_compile_options(kernel_tests PRIVATE -ffp-contract=off)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST)

# Only for the linter to find.
add_library(visible_order_unused OBJECT EXCLUDE_FROM_ALL sanitizers/visible_order.cc)

gradmesh_test_program(simulation_tests
  SOURCES simulation/queue_simulation_test.cc simulation/simulated_coordinator.cc
          simulation/simulated_worker.cc simulation/simulation_test.cc
  DEPENDS gradmesh::daemon gradmesh::decisions GTest::gtest_main)
target_compile_options(simulation_tests PRIVATE -O1)
add_test(NAME Simulation COMMAND simulation_tests)

gradmesh_test_program(simulated_workers
  SOURCES ${PROJECT_SOURCE_DIR}/bench/cluster/simulated_workers.cc
  DEPENDS gradmesh::process gradmesh::rpc)
add_dependencies(doubles simulated_workers)

function(gradmesh_mpi_test name ranks program)
  add_test(NAME ${name}
    COMMAND ${GRADMESH_MPIRUN} --allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none
            --mca pml ob1 --mca btl self,sm --mca mpi_yield_when_idle 1
            -n ${ranks} $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT UCX_MEM_EVENTS=no)  # As workers do.
endfunction()

gradmesh_test_program(mpi_tests
  SOURCES conformance/communicator_suite.cc conformance/mpi_main.cc
  DEPENDS gradmesh::comm)
gradmesh_test_program(nccl_double_tests
  SOURCES conformance/communicator_suite.cc conformance/cuda_memory.cc
          conformance/nccl_double_main.cc
  DEPENDS gradmesh::nccl_double)
# So many ranks sum along a ring and in a tree.
gradmesh_mpi_test(Communicator.Mpi.On11Ranks 11 mpi_tests)
foreach(ranks 1 2 5)
  gradmesh_mpi_test(Communicator.Mpi.On${ranks}Ranks ${ranks} mpi_tests)
  foreach(timing early late)
    gradmesh_mpi_test(Communicator.NcclDouble.On${ranks}Ranks.${timing} ${ranks}
      nccl_double_tests ${timing})
  endforeach()
endforeach()

gradmesh_test_program(gpu_double_tests
  SOURCES conformance/cuda_memory.cc conformance/kernel_suite.cc unit/strict_device_test.cc
  DEPENDS gradmesh::kernels strict_device GTest::gtest_main)
gtest_discover_tests(gpu_double_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_PREFIX OnHost.)

# Its figures mean nothing here, but it must run.
gradmesh_test_program(gpu_bench_on_double
  SOURCES ${PROJECT_SOURCE_DIR}/bench/gpu/kernels.cc
  DEPENDS gradmesh::kernels strict_device)
# The program also succeeds if it finds no GPU, so the test demands its last line too. CTest's
# PASS_REGULAR_EXPRESSION would ignore the exit status.
add_test(NAME OnHost.GpuBenchmarkRuns
  COMMAND sh -c [[report=$("$0" 65536) && echo "$report" | grep "normal initializer"]]
          $<TARGET_FILE:gpu_bench_on_double>)

gradmesh_test_program(property_tests
  SOURCES property/any_layout_test.cc property/random_job.cc
          ${PROJECT_SOURCE_DIR}/worker/rank/device/no_gpu.cc
  DEPENDS gradmesh::decisions gradmesh::prepare gradmesh::rank)
gradmesh_mpi_test(AnyLayout.AgreesWithOneRank 6 property_tests)

# CTest starts the longest tests first, also before it has timed them.
set_tests_properties(AnyLayout.AgreesWithOneRank Simulation PROPERTIES COST 100)
