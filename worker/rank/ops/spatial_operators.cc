// Convolution and pooling over one or two axes, with channels last and Keras's padding.

#include <cmath>

#include "ATen/ops/avg_pool2d.h"
#include "ATen/ops/constant_pad_nd.h"
#include "ATen/ops/conv2d.h"
#include "ATen/ops/max_pool2d.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

using Pair = std::array<int64_t, 2>;

// A sequence is an image of height 1.
Pair PairOf(const c10::IValue& list) {
  const auto sizes = list.toListRef();
  return {sizes.size() == 1 ? 1 : sizes.at(0).toInt(), sizes.back().toInt()};
}

at::Tensor ToImage(const at::Tensor& x) {
  return (x.dim() == 3 ? x.unsqueeze(1) : x).permute({0, 3, 1, 2});
}

at::Tensor FromImage(const at::Tensor& image, const at::Tensor& like) {
  const at::Tensor x = image.permute({0, 2, 3, 1});
  return like.dim() == 3 ? x.squeeze(1) : x;
}

// Left, right, top and bottom. Where "same" is uneven, the end gets more.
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

}  // namespace

Operator BindConvolution(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& x = stack[0].toTensor();
    const at::Tensor& given = stack[1].toTensor();
    const at::Tensor kernel = (given.dim() == 3 ? given.unsqueeze(0) : given).permute({3, 2, 0, 1});
    const Pair strides = PairOf(stack[3]);
    const Pair dilations = PairOf(stack[4]);
    const Pair window = {(kernel.size(2) - 1) * dilations[0] + 1,
                         (kernel.size(3) - 1) * dilations[1] + 1};
    at::Tensor image = ToImage(x);
    const auto padding = PaddingOf(image, window, strides, stack[5].toStringRef());
    const bool is_even = padding[0] == padding[1] && padding[2] == padding[3];
    if (!is_even) image = at::constant_pad_nd(image, padding);
    const Pair margins = is_even ? Pair{padding[2], padding[0]} : Pair{};
    return Return(stack,
                  FromImage(at::conv2d(image, kernel, stack[2].toOptional<at::Tensor>(), strides,
                                       at::IntArrayRef(margins), dilations, stack[6].toInt()),
                            x));
  };
}

Operator BindPool(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& x = stack[0].toTensor();
    const at::Tensor image = ToImage(x);
    const Pair window = PairOf(stack[2]);
    const Pair strides = PairOf(stack[3]);
    const auto padding = PaddingOf(image, window, strides, stack[4].toStringRef());
    const bool is_padded = padding != std::array<int64_t, 4>{};
    const auto padded = [&](const at::Tensor& tensor, double value) {
      return is_padded ? at::constant_pad_nd(tensor, padding, value) : tensor;
    };
    if (stack[1].toStringRef() == "max") {
      return Return(stack, FromImage(at::max_pool2d(padded(image, -INFINITY), window, strides), x));
    }
    at::Tensor means = at::avg_pool2d(padded(image, 0), window, strides);
    if (is_padded) {  // Padding does not count in a mean.
      means = means.div(at::avg_pool2d(
          padded(image.new_ones({1, 1, image.size(2), image.size(3)}), 0), window, strides));
    }
    return Return(stack, FromImage(means, x));
  };
}

}  // namespace gradmesh::rank
