#ifndef GRADMESH_TESTS_GPU_REQUIRE_GPU_H_
#define GRADMESH_TESTS_GPU_REQUIRE_GPU_H_

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <iostream>

namespace gradmesh::conformance {

// Returns the number of GPUs. With none, it exits with the status that CTest reports as skipped.
inline int RequireGpus() {
  constexpr int kSkipped = 77;
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count > 0) return count;
  std::cout << "skipped, for lack of a GPU: " << cudaGetErrorString(code) << '\n';
  std::exit(kSkipped);
}

}  // namespace gradmesh::conformance

#endif  // GRADMESH_TESTS_GPU_REQUIRE_GPU_H_
