// Our operators for linear maps, dropout and attention.

#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/linear.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "common/base/random.h"
#include "torch/csrc/autograd/custom_function.h"
#include "worker/rank/interpreter/operator.h"

namespace gradmesh::rank {
namespace {

// One dropout mask, which is computed again for the backward pass instead of being kept.
struct Mask : torch::CustomClassHolder {
  Mask(const Device& device, float rate, uint64_t key, Runs part)
      : device(device), rate(rate), key(key), part(std::move(part)) {}

  at::Tensor ApplyTo(const at::Tensor& tensor) const {
    const at::Tensor in = tensor.contiguous();
    at::Tensor out = device.Empty(in.sizes());
    device.kernels().Dropout(device.stream(), rate, key, part, DataOf<float>(in),
                             DataOf<float>(out));
    return out;
  }

  Device device;
  float rate;
  uint64_t key;
  Runs part;
};

struct Masked : torch::autograd::Function<Masked> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const c10::intrusive_ptr<Mask>& mask) {
    context->saved_data["mask"] = c10::IValue::make_capsule(mask);
    return mask->ApplyTo(x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto mask = context->saved_data["mask"].toCapsule();
    return {static_cast<const Mask&>(*mask).ApplyTo(gradients[0]), {}};
  }
};

// Drops elements by the step, the node and their position in the global batch.
class KeyedDropout {
 public:
  // `like` has its rows where the tensors to come have theirs.
  KeyedDropout(const Binding& binding, const v1::Value& like)
      : device_(binding.site.device()),
        node_(binding.node_index),
        row_dimension_(like.has_row_dimension() ? like.row_dimension() : -1) {}

  at::Tensor operator()(const Pass& pass, const at::Tensor& x, double rate) const {
    if (!pass.training || rate == 0) return x;
    if (rate >= 1) return x * 0;
    std::vector<int64_t> global_shape = x.sizes().vec();
    Box part = Box::Whole(global_shape);
    if (row_dimension_ >= 0) {
      const int64_t per_row = x.size(row_dimension_) / pass.batch.tensor_rows();
      global_shape[row_dimension_] = pass.batch.global_rows * per_row;
      part.offset[row_dimension_] = pass.batch.share.begin * per_row;
    }
    return Masked::apply(
        x, c10::make_intrusive<Mask>(device_, rate, RandomBits(pass.random_key, node_),
                                     Runs(global_shape, part)));
  }

 private:
  const Device& device_;
  const int node_;
  const int row_dimension_;
};

// What fused attention computes, with a place for our dropout. A query that may see no key gets
// zeros.
at::Tensor AttentionWeights(const at::Tensor& query, const at::Tensor& key,
                            const std::optional<at::Tensor>& mask, bool causal, double scale) {
  at::Tensor scores = query.matmul(key.transpose(-2, -1)) * scale;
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
    return Return(stack, at::linear(stack[0].toTensor(), stack[3].toBool() ? weight : weight.t(),
                                    stack[2].toOptional<at::Tensor>()));
  };
}

Operator BindDropout(const Binding& binding) {
  return [drop = KeyedDropout(binding, binding.argument(0))](Pass& pass, torch::jit::Stack& stack) {
    return Return(stack, drop(pass, stack[0].toTensor(), stack[1].toScalar().toDouble()));
  };
}

Operator BindAttention(const Binding& binding) {
  return [drop = KeyedDropout(binding, binding.argument(0))](Pass& pass, torch::jit::Stack& stack) {
    const at::Tensor& query = stack[0].toTensor();
    const at::Tensor& key = stack[1].toTensor();
    const at::Tensor& value = stack[2].toTensor();
    const auto mask = stack[3].toOptional<at::Tensor>();
    const double rate = stack[4].toScalar().toDouble();
    const bool causal = stack[5].toBool();
    const double scale =
        stack[6].isNone() ? 1 / std::sqrt(query.size(-1)) : stack[6].toScalar().toDouble();
    if ((!pass.training || rate == 0) && !(causal && mask)) {
      return Return(stack,
                    at::scaled_dot_product_attention(query, key, value, mask, 0, causal, scale));
    }
    return Return(
        stack, drop(pass, AttentionWeights(query, key, mask, causal, scale), rate).matmul(value));
  };
}

}  // namespace gradmesh::rank
