// Implements PyTorch's conv2d in the layout, and on the kernel, that suit its sizes.
#include <optional>
#include <utility>
#include <vector>

#include <algorithm>
#include "ATen/TensorOperators.h"
#include "ATen/ops/conv2d.h"
#include "worker/kernels/cpu/convolution.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/manual_gradient.h"

namespace gradmesh::rank {
namespace {

// Returns the sizes of a convolution if our kernel suits it. oneDNN is faster on large images, and
// our products need some rows and channels to fill their tiles.
std::optional<kernels::Convolution> ForHostKernel(const at::Tensor& x, const at::Tensor& weight,
                                                  at::IntArrayRef stride, at::IntArrayRef padding,
                                                  at::IntArrayRef dilation) {
  constexpr int64_t kMostPixels = 256;
  constexpr int64_t kLeastRows = 6;
  constexpr int64_t kLeastChannels = 32;
  if (!x.is_cpu() || x.scalar_type() != at::kFloat || weight.dim() != 4 ||
      x.size(1) != weight.size(1)) {
    return std::nullopt;
  }
  kernels::Convolution shape = {x.size(0), x.size(1), weight.size(0)};
  for (const int d : {0, 1}) {
    const int64_t room = x.size(2 + d) + 2 * padding[d] - (weight.size(2 + d) - 1) * dilation[d];
    if (stride[d] < 1 || dilation[d] < 1 || padding[d] < 0 || weight.size(2 + d) < 1 || room < 1) {
      return std::nullopt;
    }
    shape.axes[d] = {x.size(2 + d),      CeilDiv(room, stride[d]),
                     weight.size(2 + d), stride[d],
                     padding[d],         dilation[d]};
  }
  const bool suits = shape.axes[0].output * shape.axes[1].output <= kMostPixels && x.numel() > 0 &&
                     shape.rows >= kLeastRows &&
                     std::min(shape.inputs, shape.outputs) >= kLeastChannels;
  return suits ? std::optional(shape) : std::nullopt;
}

// Batch norms and elementwise operators keep this layout, so a chain of layers copies only once.
at::Tensor ByPixel(const at::Tensor& images) { return images.permute({2, 3, 0, 1}).contiguous(); }
at::Tensor AsImages(const at::Tensor& pixels) { return pixels.permute({2, 3, 0, 1}); }

at::Tensor HostConvolution(const kernels::Convolution& shape, const at::Tensor& x,
                           const at::Tensor& weight, const at::Tensor& bias) {
  const at::Tensor pixels = ByPixel(Detached(x));
  const at::Tensor weights = Detached(weight);
  const at::Tensor y =
      pixels.new_empty({shape.axes[0].output, shape.axes[1].output, shape.rows, shape.outputs});
  const at::Tensor offsets =
      bias.defined() ? Detached(bias).reshape({shape.outputs}).contiguous() : bias;
  kernels::Convolve(shape, DataOf<float>(pixels), DataOf<float>(weights.contiguous()),
                    DataOf<float>(offsets), DataOf<float>(y));
  const auto backward = [shape, pixels, weights,
                         needs = std::vector{NeedsGradient(x), NeedsGradient(weight),
                                             NeedsGradient(bias)}](const Tensors& gradients) {
    const at::Tensor of_y = ByPixel(gradients[0]);
    Tensors found(3);
    if (needs[0]) {
      found[0] = AsImages(pixels.new_empty(pixels.sizes()));
      kernels::ConvolveBackward(shape, DataOf<float>(of_y), DataOf<float>(weights.contiguous()),
                                DataOf<float>(found[0]));
    }
    if (needs[1]) {
      found[1] = weights.new_empty(weights.sizes());
      kernels::ConvolveForWeights(shape, DataOf<float>(pixels), DataOf<float>(of_y),
                                  DataOf<float>(found[1]));
    }
    if (needs[2]) found[2] = of_y.flatten(0, 2).sum(0);
    return found;
  };
  return WithGradient({x, weight, bias}, {AsImages(y)}, backward)[0];
}

at::Tensor ImageConvolutionKernel(const at::Tensor& x, const at::Tensor& weight,
                                  const std::optional<at::Tensor>& bias,
                                  ListArgument<int64_t> strides, ListArgument<int64_t> paddings,
                                  ListArgument<int64_t> dilations, int64_t groups) {
  const std::vector<int64_t> stride = strides.ToVector();
  const std::vector<int64_t> padding = paddings.ToVector();
  const std::vector<int64_t> dilation = dilations.ToVector();
  if (const auto shape = ForHostKernel(x, weight, stride, padding, dilation);
      shape && groups == 1) {
    return HostConvolution(*shape, x, weight, bias.value_or(at::Tensor()));
  }
  // oneDNN and the tensor cores of a GPU work with the channels last. In another layout they would
  // copy each image and each result.
  const bool wants_channels_last = x.is_cpu() || Has16Bits(x.scalar_type());
  return at::conv2d(wants_channels_last ? x.contiguous(at::MemoryFormat::ChannelsLast) : x, weight,
                    bias, stride, at::IntArrayRef(padding), dilation, groups);
}

}  // namespace

void AddConvolutionKernel(KernelRegistry& kernels) {
  kernels.Add("lowered.conv2d", ImageConvolutionKernel);
}

}  // namespace gradmesh::rank
