# Finds the CUDA toolkit, NCCL and a CUDA build of LibTorch.

# Machine code for these, and PTX that the driver compiles for later GPUs.
set(GRADMESH_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile kernels for")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # The one that LibTorch has loaded.
set(CMAKE_CUDA_ARCHITECTURES ${GRADMESH_CUDA_ARCHITECTURES})
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)

# LibTorch's package wants a list of its own, and turns it into flags for everyone.
set(TORCH_CUDA_ARCH_LIST 8.0)
set(own_cuda_flags "${CMAKE_CUDA_FLAGS}")
unset(CMAKE_CUDA_ARCHITECTURES)
find_package(Torch CONFIG REQUIRED)
set(CMAKE_CUDA_FLAGS "${own_cuda_flags}")
set(CMAKE_CUDA_ARCHITECTURES ${GRADMESH_CUDA_ARCHITECTURES})

# PyTorch's wheel has its NCCL beside it, under a versioned name only.
set(wheel_nccl ${TORCH_INSTALL_PREFIX}/../nvidia/nccl)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${wheel_nccl}/include REQUIRED)
find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${wheel_nccl}/lib REQUIRED)
add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES
  IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
