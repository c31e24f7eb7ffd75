# The tests that need a GPU. As a project of its own, this folder builds them, and the benchmark,
# from PyTorch's wheel and the kit alone; see ./standalone.
cmake_minimum_required(VERSION 3.25.2)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(gradmesh_gpu LANGUAGES C CXX)
  set(GRADMESH_CUDA ON)
  find_package(absl CONFIG REQUIRED)
  find_package(hwy CONFIG REQUIRED)
  find_package(GTest CONFIG REQUIRED)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  include(${root}/cmake/targets.cmake)
  include(${root}/cmake/cuda.cmake)
  # The kit's libraries may need a newer one than this host's compiler has.
  find_library(KIT_CXX_RUNTIME libstdc++.so.6 REQUIRED)
  gradmesh_library(base
    SOURCES ${root}/common/base/status.cc ${root}/common/base/trace.cc ${root}/common/mesh/box.cc
    DEPENDS absl::absl_check absl::cleanup absl::cord absl::statusor absl::synchronization
            absl::time ${KIT_CXX_RUNTIME})
  add_subdirectory(${root}/worker/kernels kernels)
  add_subdirectory(${root}/worker/comm/nccl nccl)
  enable_testing()
endif()

set(suites ${root}/tests/conformance)
gradmesh_test_program(gpu_kernel_tests
  SOURCES kernels_main.cc ${suites}/cuda_memory.cc ${suites}/kernel_suite.cc
  DEPENDS gradmesh::cuda_kernels gradmesh::kernels)
gradmesh_test_program(gpu_nccl_tests
  SOURCES nccl_main.cc ${suites}/communicator_suite.cc ${suites}/cuda_memory.cc
  DEPENDS gradmesh::nccl)
add_test(NAME Gpu.Kernels COMMAND gpu_kernel_tests)
add_test(NAME Gpu.Communicator COMMAND gpu_nccl_tests)
set_tests_properties(Gpu.Kernels Gpu.Communicator PROPERTIES
  LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 300 RUN_SERIAL ON)

gradmesh_test_program(gpu_bench
  SOURCES ${root}/bench/gpu/kernels.cc ${root}/worker/rank/device/cuda_gpu.cc
  DEPENDS gradmesh::cuda_kernels gradmesh::kernels gradmesh::nccl torch)
target_compile_options(gpu_bench PRIVATE -O2)

add_custom_target(gpu_programs DEPENDS gpu_bench gpu_kernel_tests gpu_nccl_tests)
