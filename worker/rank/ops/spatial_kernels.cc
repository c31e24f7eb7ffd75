// Implements convolution and pooling over one or two axes, with channels last and Keras's padding.

#include <cmath>

#include "ATen/ops/avg_pool2d.h"
#include "ATen/ops/constant_pad_nd.h"
#include "ATen/ops/conv2d.h"
#include "ATen/ops/max_pool2d.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

using Pair = std::array<int64_t, 2>;

// Returns the sizes for height and width. A sequence counts as an image of height 1.
Pair PairOf(ListArgument<int64_t> sizes) {
  return {sizes.size() == 1 ? 1 : sizes[0], sizes[sizes.size() - 1]};
}

at::Tensor ToImage(const at::Tensor& x) {
  return (x.dim() == 3 ? x.unsqueeze(1) : x).permute({0, 3, 1, 2});
}

at::Tensor FromImage(const at::Tensor& image, const at::Tensor& like) {
  const at::Tensor x = image.permute({0, 2, 3, 1});
  return like.dim() == 3 ? x.squeeze(1) : x;
}

// Returns the padding at the left, right, top and bottom. Where "same" is uneven, the end gets
// more.
std::array<int64_t, 4> PaddingOf(const at::Tensor& image, Pair window, Pair strides,
                                 std::string_view mode) {
  std::array<int64_t, 4> padding = {};
  for (const int axis : {0, 1}) {
    const int64_t size = image.size(2 + axis);
    // Even "valid" pads a batch whose rows all happen to be shorter than the window.
    const int64_t starts = mode == "valid" ? 1
                           : mode == "causal"
                               ? size
                               : (CeilDiv(size, strides[axis]) - 1) * strides[axis] + 1;
    const int64_t total = std::max<int64_t>(0, starts - 1 + window[axis] - size);
    padding[2 - 2 * axis] = mode == "valid" ? 0 : mode == "causal" ? total : total / 2;
    padding[3 - 2 * axis] = total - padding[2 - 2 * axis];
  }
  return padding;
}

at::Tensor ConvolutionKernel(const at::Tensor& x, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias, ListArgument<int64_t> strides,
                             ListArgument<int64_t> dilations, std::string_view padding,
                             int64_t groups) {
  const at::Tensor kernel =
      (weight.dim() == 3 ? weight.unsqueeze(0) : weight).permute({3, 2, 0, 1});
  const Pair steps = PairOf(strides);
  const Pair gaps = PairOf(dilations);
  const Pair window = {(kernel.size(2) - 1) * gaps[0] + 1, (kernel.size(3) - 1) * gaps[1] + 1};
  at::Tensor image = ToImage(x);
  const auto sides = PaddingOf(image, window, steps, padding);
  const bool is_even = sides[0] == sides[1] && sides[2] == sides[3];
  if (!is_even) image = at::constant_pad_nd(image, sides);
  const Pair margins = is_even ? Pair{sides[2], sides[0]} : Pair{};
  return FromImage(at::conv2d(image, kernel, bias, steps, at::IntArrayRef(margins), gaps, groups),
                   x);
}

at::Tensor PoolKernel(const at::Tensor& x, std::string_view method, ListArgument<int64_t> window,
                      ListArgument<int64_t> strides, std::string_view padding) {
  const at::Tensor image = ToImage(x);
  const Pair size = PairOf(window);
  const Pair steps = PairOf(strides);
  const auto sides = PaddingOf(image, size, steps, padding);
  const bool is_padded = sides != std::array<int64_t, 4>{};
  const auto padded = [&](const at::Tensor& tensor, double value) {
    return is_padded ? at::constant_pad_nd(tensor, sides, value) : tensor;
  };
  if (method == "max") return FromImage(at::max_pool2d(padded(image, -INFINITY), size, steps), x);
  at::Tensor means = at::avg_pool2d(padded(image, 0), size, steps);
  if (is_padded) {  // Padding does not count in a mean.
    means = means.div(at::avg_pool2d(
        padded(image.new_ones({1, 1, image.size(2), image.size(3)}), 0), size, steps));
  }
  return FromImage(means, x);
}

}  // namespace

void AddSpatialKernels(KernelRegistry& kernels) {
  kernels.Add("gradmesh.convolution", ConvolutionKernel);
  kernels.Add("gradmesh.pool", PoolKernel);
}

}  // namespace gradmesh::rank
