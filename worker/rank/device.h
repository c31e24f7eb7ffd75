#ifndef GRADMESH_WORKER_RANK_DEVICE_H_
#define GRADMESH_WORKER_RANK_DEVICE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "common/base/stream.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::rank {

at::ScalarType ToScalarType(v1::DataType type);

// Where a rank computes.
class Device {
 public:
  static Device Cpu(int threads);

  const kernels::Kernels& kernels() const { return *kernels_; }
  Stream stream() const { return {}; }
  at::TensorOptions options(at::ScalarType type = at::kFloat) const {
    return at::TensorOptions(device_).dtype(type);
  }

  at::Tensor Empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  at::Tensor Zeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  // Zeros for a variable or a slot, placed for long sweeps and scattered access. On the CPU, pages
  // take no memory until they are written.
  at::Tensor State(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;

  at::Tensor Upload(const at::Tensor& host) const { return host.to(device_); }
  // Takes over the vector's memory where it can.
  at::Tensor Upload(std::vector<int64_t> values) const;
  at::Tensor Upload(std::vector<float> values) const;

 private:
  Device(at::Device device, const kernels::Kernels& kernels)
      : device_(device), kernels_(&kernels) {}

  at::Device device_;
  const kernels::Kernels* kernels_;
};

// Null for a tensor that is not defined.
template <typename T>
T* DataOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// The same values, contiguous and shared with no other tensor. It copies only if it must.
at::Tensor Own(at::Tensor tensor);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_H_
