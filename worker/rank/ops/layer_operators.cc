// Our operators for linear maps, dropout and attention.

#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "common/base/random.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

// Drops elements by the step, the node and their position in the global batch. The mask is computed
// again for the backward pass instead of being kept.
class KeyedDropout {
 public:
  // `like` has its rows, and its split dimension, where the tensors to come have theirs.
  KeyedDropout(const Binding& binding, const v1::Value& like)
      : device_(binding.context.device()),
        node_(binding.node().origin()),
        like_(like),
        part_(like.has_split_dimension() ? binding.PartOf(like) : Range{}) {}

  at::Tensor operator()(const Pass& pass, const at::Tensor& x, double rate) const {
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

// What fused attention computes, with a place for our dropout. A query that may see no key gets
// zeros.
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

}  // namespace

Operator BindLinear(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& weight = stack[1].toTensor();
    const at::Tensor& x = stack[0].toTensor();
    const auto bias = stack[2].toOptional<at::Tensor>();
    if (stack[3].toBool() || x.dim() < 2) {
      return Return(stack, at::linear(x, stack[3].toBool() ? weight : weight.t(), bias));
    }
    // With no transposed view of the weight, its gradient arrives as a tensor that need not be
    // copied.
    const at::Tensor rows = x.flatten(0, -2);
    const at::Tensor y = bias ? bias->addmm(rows, weight) : rows.mm(weight);
    return Return(stack, x.dim() == 2 ? y : y.unflatten(0, x.sizes().slice(0, x.dim() - 1)));
  };
}

Operator BindToHeads(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& kernel = stack[1].toTensor();
    const at::Tensor bias = stack[2].isNone() ? at::Tensor() : stack[2].toTensor().flatten();
    const at::Tensor flat = at::linear(stack[0].toTensor(), kernel.flatten(1).t(), bias);
    return Return(stack, flat.unflatten(2, kernel.sizes().slice(1)).transpose(1, 2));
  };
}

Operator BindFromHeads(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, at::linear(stack[0].toTensor().transpose(1, 2).flatten(2),
                                    stack[1].toTensor().flatten(0, 1).t(),
                                    stack[2].toOptional<at::Tensor>()));
  };
}

Operator BindConstant(const Binding& binding) {
  std::vector<float> values;
  for (const v1::Argument& item : binding.node().arguments(0).list().items()) {
    values.push_back(static_cast<float>(item.real()));
  }
  return [tensor = binding.context.device().Upload(std::move(values))](
             Pass& /*pass*/, torch::jit::Stack& stack) { return Return(stack, tensor); };
}

Operator BindDropout(const Binding& binding) {
  return [drop = KeyedDropout(binding, binding.argument(0))](Pass& pass, torch::jit::Stack& stack) {
    return Return(stack, drop(pass, stack[0].toTensor(), stack[1].toScalar().toDouble()));
  };
}

Operator BindAttention(const Binding& binding) {
  return [&device = binding.context.device(), drop = KeyedDropout(binding, binding.argument(0))](
             Pass& pass, torch::jit::Stack& stack) {
    const at::Tensor& query = stack[0].toTensor();
    const at::Tensor& key = stack[1].toTensor();
    const at::Tensor& value = stack[2].toTensor();
    auto mask = stack[3].toOptional<at::Tensor>();
    if (mask && mask->size(-1) != key.size(-2)) {
      // CUDA's fused attention refuses a mask that it has to broadcast over the keys.
      std::vector<int64_t> shape = mask->sizes().vec();
      shape.back() = key.size(-2);
      mask = mask->expand(shape).contiguous();
    }
    const double rate = stack[4].toScalar().toDouble();
    const bool causal = stack[5].toBool();
    const double scale =
        stack[6].isNone() ? 1 / std::sqrt(query.size(-1)) : stack[6].toScalar().toDouble();
    if ((!pass.training || rate == 0) && !(causal && mask)) {
      device.PrepareAttention(mask.has_value());
      return Return(stack,
                    at::scaled_dot_product_attention(query, key, value, mask, 0, causal, scale));
    }
    return Return(
        stack, drop(pass, AttentionWeights(query, key, mask, causal, scale), rate).matmul(value));
  };
}

}  // namespace gradmesh::rank
