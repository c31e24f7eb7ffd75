// Implements linear layers, dropout and attention.

#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "common/base/random.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"

namespace gradmesh::rank {
namespace {

// Chooses the elements to drop from the step, the node and their position in the global batch, so
// every mesh draws the same mask. The backward pass computes the mask again instead of saving it.
class DropoutKernel {
 public:
  // The tensors to come have their rows, and their sharded dimension, where the argument `like` has
  // its own.
  explicit DropoutKernel(const Binding& binding, std::string_view like = "x")
      : device_(binding.context.device()),
        node_(binding.node().origin()),
        like_(binding.value(like)),
        part_(like_.has_split_dimension() ? binding.PartOf(like_) : Range{}) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, double rate) const {
    if (!pass.training || rate == 0) return x;
    if (rate >= 1) return x * 0;
    const auto mask = [&device = device_, rate, key = RandomBits(pass.random_key, node_),
                       part = GlobalPart(pass.batch, x)](const at::Tensor& tensor) {
      const at::Tensor in = tensor.to(at::kFloat).contiguous();
      at::Tensor out = device.Empty(in.sizes());
      device.kernels().Dropout(device.stream(), rate, key, part, DataOf<float>(in),
                               DataOf<float>(out));
      return out.to(tensor.scalar_type());
    };
    return ApplyLinearMap(x, mask, mask);
  }

 private:
  // Returns where `x` lies in the tensor that one rank would have for the whole batch.
  Runs GlobalPart(const Batch& batch, const at::Tensor& x) const {
    std::vector<int64_t> shape = x.sizes().vec();
    Box box = Box::Whole(shape);
    if (like_.has_row_dimension()) {
      const int d = like_.row_dimension();
      const Range rows = like_.has_group_rows() ? batch.group : batch.share;
      const int64_t per_row = x.size(d) / std::max<int64_t>(1, rows.size());
      shape[d] = batch.global_rows * per_row;
      box.offset[d] = rows.begin * per_row;
    }
    if (like_.has_split_dimension()) {
      shape[like_.split_dimension()] = like_.shape(like_.split_dimension()).size();
      box.offset[like_.split_dimension()] = part_.begin;
    }
    return {shape, box};
  }

  const Device& device_;
  const int node_;
  const v1::Value& like_;
  const Range part_;
};

// Returns the softmax weights that fused attention would use, so that our dropout can act on them.
// A query that may see no key gets zeros.
at::Tensor AttentionWeights(const at::Tensor& query, const at::Tensor& key,
                            const std::optional<at::Tensor>& mask, bool causal, double scale) {
  // Scaling first keeps the product within the range of float16.
  at::Tensor scores = (query * scale).matmul(key.transpose(-2, -1));
  if (causal) {
    const at::Tensor later =
        at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool));
    scores = scores.masked_fill(later.triu(1), -INFINITY);
  }
  if (!mask) return scores.softmax(-1);
  scores = mask->scalar_type() == at::kBool ? scores.masked_fill(mask->logical_not(), -INFINITY)
                                            : scores + *mask;
  const at::Tensor blind = scores.isneginf().all(-1, /*keepdim=*/true);
  return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0);
}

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

class AttentionKernel {
 public:
  explicit AttentionKernel(const Binding& binding)
      : device_(binding.context.device()), dropout_(binding, "query") {}

  at::Tensor operator()(Pass& pass, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value, const std::optional<at::Tensor>& mask,
                        double dropout_rate, bool causal, std::optional<double> scale) const {
    std::optional<at::Tensor> full_mask = mask;
    if (mask && mask->size(-1) != key.size(-2)) {
      // CUDA's fused attention refuses a mask that it has to broadcast over the keys.
      std::vector<int64_t> shape = mask->sizes().vec();
      shape.back() = key.size(-2);
      full_mask = mask->expand(shape).contiguous();
    }
    const double factor = scale.value_or(1 / std::sqrt(query.size(-1)));
    if ((!pass.training || dropout_rate == 0) && !(causal && mask)) {
      device_.PrepareAttention(mask.has_value());
      return at::scaled_dot_product_attention(query, key, value, full_mask, 0, causal, factor);
    }
    const at::Tensor weights = AttentionWeights(query, key, full_mask, causal, factor);
    return dropout_(pass, weights, dropout_rate).matmul(value);
  }

 private:
  const Device& device_;
  const DropoutKernel dropout_;
};

}  // namespace

void AddLayerKernels(KernelRegistry& kernels) {
  kernels.Add("gradmesh.linear", LinearKernel);
  kernels.Add("gradmesh.to_heads", ToHeadsKernel);
  kernels.Add("gradmesh.from_heads", FromHeadsKernel);
  kernels.Add<DropoutKernel>("gradmesh.dropout");
  kernels.Add<AttentionKernel>("gradmesh.attention");
}

}  // namespace gradmesh::rank
