#ifndef GRADMESH_WORKER_RANK_OPS_AXIS_TAPS_H_
#define GRADMESH_WORKER_RANK_OPS_AXIS_TAPS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {

// Describes, as a sparse matrix, what pooling, padding or resampling does along one axis. Each tap
// adds one input position, times a weight, to one output position.
class AxisTaps {
 public:
  struct Sizes {
    int64_t input;
    int64_t output;
  };
  struct Window {
    int64_t size;
    int64_t stride;
    int64_t padding;
  };
  // Says what the sum over a window is divided by.
  enum class Divisor { kOne, kRealCells, kPaddedCells };
  enum class Filter { kLinear, kCubic };

  // These factories follow ATen's operators. `before` is the padding at the start, and may be
  // negative.
  static AxisTaps AdaptiveMean(Sizes sizes);
  static AxisTaps Pooling(Sizes sizes, Window window, Divisor divisor);
  static AxisTaps Reflection(Sizes sizes, int64_t before);
  static AxisTaps Replication(Sizes sizes, int64_t before);
  // Positions are rounded as they are in the forward kernel for tensors of `type`.
  static AxisTaps Interpolation(Sizes sizes, Filter filter, bool align_corners,
                                std::optional<double> scale, at::ScalarType type);

  // Takes a gradient back through the operator along `dimension`. The sums go through index_add,
  // which has a deterministic kernel that sorts only one key for each tap.
  at::Tensor Transposed(const Device& device, const at::Tensor& gradient, int64_t dimension) const;

 private:
  explicit AxisTaps(Sizes sizes) : sizes_(sizes) {}

  void Add(int64_t output, int64_t input, double weight);

  Sizes sizes_;
  std::vector<int64_t> outputs_;
  std::vector<int64_t> inputs_;
  std::vector<double> weights_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_AXIS_TAPS_H_
