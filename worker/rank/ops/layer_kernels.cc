// Implements linear layers, dropout, random draws and attention.

#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"

namespace gradmesh::rank {
namespace {

// Gives a node's random numbers their key and their positions. Neither depends on the rank or the
// micro-batch, so every mesh draws the same numbers.
class RandomStream {
 public:
  // The tensors to come have their rows, and their sharded dimension, where `like` has its own.
  RandomStream(const Binding& binding, const v1::Value& like)
      : node_(binding.node().origin()),
        like_(like),
        part_(like.has_split_dimension() ? binding.PartOf(like) : Range{}) {}

  uint64_t Key(const Pass& pass) const {
    return RandomBits(pass.training ? pass.random_key : pass.batch.evaluation_key, node_);
  }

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

 private:
  const int node_;
  const v1::Value& like_;
  const Range part_;
};

// The backward pass computes the mask again instead of saving it.
class DropoutKernel {
 public:
  // The tensors to come are laid out like the argument `like`.
  explicit DropoutKernel(const Binding& binding, std::string_view like = "x")
      : device_(binding.context.device()), stream_(binding, binding.value(like)) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, double rate) const {
    if (!pass.training || rate == 0) return x;
    if (rate >= 1) return x * 0;
    const auto mask = [&device = device_, rate, key = stream_.Key(pass),
                       part = stream_.GlobalPart(pass.batch, x)](const at::Tensor& tensor) {
      const at::Tensor in = tensor.to(at::kFloat).contiguous();
      at::Tensor out = device.Empty(in.sizes());
      device.kernels().Dropout(device.stream(), rate, key, part, DataOf<float>(in),
                               DataOf<float>(out));
      return out.to(tensor.scalar_type());
    };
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
                           stream_.GlobalPart(pass.batch, out), DataOf<float>(out));
    return out;
  }

 private:
  const Device& device_;
  const RandomStream stream_;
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
  kernels.Add<RandomKernel>("gradmesh.random");
  kernels.Add<AttentionKernel>("gradmesh.attention");
}

}  // namespace gradmesh::rank
