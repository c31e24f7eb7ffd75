# The C++ tests and the benchmark that need a GPU. They run as stages of the kit; see run_kit.py.
set(root ${PROJECT_SOURCE_DIR})
set(suites ${root}/tests/conformance)
gradmesh_test_program(gpu_kernel_tests
  SOURCES kernels_main.cc ${suites}/cuda_memory.cc ${suites}/kernel_suite.cc
  DEPENDS gradmesh::cuda_kernels gradmesh::kernels)
gradmesh_test_program(gpu_nccl_tests
  SOURCES nccl_main.cc ${suites}/communicator_suite.cc ${suites}/cuda_memory.cc
  DEPENDS gradmesh::nccl)

gradmesh_test_program(gpu_bench
  SOURCES ${root}/bench/gpu/kernels.cc ${root}/worker/rank/device/cuda_gpu.cc
  DEPENDS gradmesh::cuda_kernels gradmesh::kernels gradmesh::nccl torch_cuda_library)
target_compile_options(gpu_bench PRIVATE -O2)

add_custom_target(gpu_programs DEPENDS gpu_bench gpu_kernel_tests gpu_nccl_tests)
