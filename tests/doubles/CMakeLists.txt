# Doubles of a disk that fails, of NFS, and of a GPU and its libraries.

gradmesh_library(crashing_file_system SOURCES crashing_file_system.cc DEPENDS gradmesh::storage)
gradmesh_library(nfs_client SOURCES nfs_client.cc DEPENDS gradmesh::storage)

# The injector takes only MPI's declarations, since it is preloaded into programs without MPI too.
add_library(fault_injector SHARED fault_injector.cc)
target_include_directories(fault_injector SYSTEM PRIVATE ${MPI_C_INCLUDE_DIRS})
target_include_directories(fault_injector PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(fault_injector PRIVATE OMPI_SKIP_MPICXX)
target_link_libraries(fault_injector PRIVATE ${CMAKE_DL_LIBS})

gradmesh_library(cuda_double
  SOURCES cuda/kernels.cc cuda/queue.cc cuda/runtime.cc
  DEPENDS gradmesh::base)
target_include_directories(gradmesh_cuda_double PUBLIC cuda/include)
# A GPU faults on a vector that is not aligned.
target_compile_options(gradmesh_cuda_double PRIVATE
  -O2 -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error)

# This library is the real NCCL communicator, built on the double of NCCL.
set(nccl ${PROJECT_SOURCE_DIR}/worker/comm/nccl)
gradmesh_library(nccl_double
  SOURCES nccl/debug_log.cc nccl/nccl.cc nccl/transfer.cc
          ${nccl}/nccl_communicator.cc ${nccl}/nccl_stream.cc ${nccl}/pending_collectives.cc
  DEPENDS gradmesh::comm gradmesh::cuda_double)
target_include_directories(gradmesh_nccl_double PUBLIC nccl/include)

# This is an object library, because its operators register themselves and a linker would drop them.
add_library(strict_device OBJECT
  strict_device/determinism.cc strict_device/gpu.cc strict_device/operators.cc
  strict_device/runtime.cc)
target_link_libraries(strict_device PUBLIC gradmesh::nccl_double torch)
# At -O0, the rank would export unoptimized copies of std::string's members, which LibTorch
# would then use while it starts.
target_compile_options(strict_device PRIVATE -O1)

add_library(nvml_double SHARED nvml.cc)
set_target_properties(nvml_double PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)

# In this second set of programs, the rank for GPUs has the strict device as its GPU.
add_executable(rank_double)
target_link_libraries(rank_double PRIVATE strict_device gradmesh::rank_main)
set_target_properties(rank_double PROPERTIES
  OUTPUT_NAME gradmesh-rank-cuda RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_custom_target(doubles ALL
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:gradmesh>
          $<TARGET_FILE:gradmesh-coordinator> $<TARGET_FILE:gradmesh-prepare>
          $<TARGET_FILE:gradmesh-rank> $<TARGET_FILE:gradmesh-worker>
          $<TARGET_FILE:gradmesh-bind> $<TARGET_FILE:gradmesh-s3> .
  DEPENDS programs fault_injector nvml_double rank_double)
