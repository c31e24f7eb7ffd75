# Finds the CUDA toolkit, NCCL and a CUDA build of LibTorch.

# The build has machine code for these GPUs, and PTX that the driver compiles for later GPUs.
set(GRADMESH_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "The GPUs to compile kernels for")

if(GRADMESH_SITE_PACKAGES)
  set(nvidia ${GRADMESH_SITE_PACKAGES}/nvidia)
  set(CMAKE_CUDA_COMPILER ${nvidia}/cu13/bin/nvcc)
  # In NVIDIA's wheels, the runtime has neither the folder nor the name that nvcc and CMake expect.
  set(CMAKE_CUDA_FLAGS_INIT -L${nvidia}/cu13/lib)
  set(CUDA_CUDART ${nvidia}/cu13/lib/libcudart.so.13 CACHE FILEPATH "")
  set(CUDA_cudart_LIBRARY ${CUDA_CUDART} CACHE FILEPATH "")
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # Targets link the one that LibTorch has loaded.
set(CMAKE_CUDA_ARCHITECTURES ${GRADMESH_CUDA_ARCHITECTURES})
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)

if(GRADMESH_SITE_PACKAGES)
  include(${CMAKE_CURRENT_LIST_DIR}/torch_wheel.cmake)
else()
  # LibTorch's package wants a list of its own, and turns it into flags for everyone.
  set(TORCH_CUDA_ARCH_LIST 8.0)
  set(own_cuda_flags "${CMAKE_CUDA_FLAGS}")
  unset(CMAKE_CUDA_ARCHITECTURES)
  find_package(Torch CONFIG REQUIRED)
  set(CMAKE_CUDA_FLAGS "${own_cuda_flags}")
  set(CMAKE_CUDA_ARCHITECTURES ${GRADMESH_CUDA_ARCHITECTURES})
endif()

# NCCL's wheel has the library under a versioned name only.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nvidia}/nccl/include REQUIRED)
find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${nvidia}/nccl/lib REQUIRED)
add_library(NCCL::nccl SHARED IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES
  IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
