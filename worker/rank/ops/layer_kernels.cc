// Implements linear layers, dropout and random draws.

#include "ATen/ops/linear.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/random_stream.h"

namespace gradmesh::rank {
namespace {

// The backward pass computes the mask again instead of saving it.
class DropoutKernel {
 public:
  explicit DropoutKernel(const Binding& binding)
      : device_(binding.context.device()), stream_(binding, binding.value("x")) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, double rate) const {
    if (!pass.training || rate == 0) return x;
    const DropoutMask mask = {device_, rate, stream_.Key(pass),
                              stream_.GlobalPart(pass.batch, x.sizes())};
    return ApplyLinearMap(x, mask, mask);
  }

 private:
  const Device& device_;
  const RandomStream stream_;
};

class RandomKernel {
 public:
  explicit RandomKernel(const Binding& binding)
      : device_(binding.context.device()),
        stream_(binding, binding.graph.values(binding.node().results(0))) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, std::string_view distribution,
                                        ListArgument<int64_t> size) const {
    using Kind = kernels::Distribution::Kind;
    // Moving a sample from (-1, 1) to (0, 1) is exact in float32, so neither end is reached.
    kernels::Distribution from = {Kind::kUniform, 0.5F, 0.5F};
    if (distribution == "normal") {
      from = {Kind::kNormal, 0, 1};
    } else if (distribution != "uniform") {
      return BadInput("the distribution must be uniform or normal, not ", Quoted(distribution));
    }
    std::vector<int64_t> shape(size.size());
    for (size_t d = 0; d < shape.size(); ++d) shape[d] = size[d];
    at::Tensor out = device_.Empty(shape);
    if (out.numel() == 0) return out;
    device_.kernels().Fill(device_.stream(), from, stream_.Key(pass),
                           stream_.GlobalPart(pass.batch, shape), DataOf<float>(out));
    return out;
  }

 private:
  const Device& device_;
  const RandomStream stream_;
};

at::Tensor LinearKernel(const at::Tensor& x, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias, bool transposed) {
  if (transposed || x.dim() < 2) return at::linear(x, transposed ? weight : weight.t(), bias);
  // Without a transposed view of the weight, its gradient arrives contiguous and needs no copy.
  const at::Tensor rows = x.flatten(0, -2);
  const at::Tensor y = bias ? bias->addmm(rows, weight) : rows.mm(weight);
  return x.dim() == 2 ? y : y.unflatten(0, x.sizes().slice(0, x.dim() - 1));
}

at::Tensor ToHeadsKernel(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias) {
  const at::Tensor flat_bias = bias ? bias->flatten() : at::Tensor();
  const at::Tensor flat = at::linear(x, weight.flatten(1).t(), flat_bias);
  return flat.unflatten(2, weight.sizes().slice(1)).transpose(1, 2);
}

at::Tensor FromHeadsKernel(const at::Tensor& x, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias) {
  return at::linear(x.transpose(1, 2).flatten(2), weight.flatten(0, 1).t(), bias);
}

}  // namespace

void AddLayerKernels(KernelRegistry& kernels) {
  kernels.Add("gradmesh.linear", LinearKernel);
  kernels.Add("gradmesh.to_heads", ToHeadsKernel);
  kernels.Add("gradmesh.from_heads", FromHeadsKernel);
  kernels.Add<DropoutKernel>("gradmesh.dropout");
  kernels.Add<RandomKernel>("gradmesh.random");
}

}  // namespace gradmesh::rank
