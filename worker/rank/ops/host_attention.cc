// Connects the CPU's attention kernel to autograd.
#include <algorithm>
#include <array>
#include <utility>

#include "ATen/TensorOperators.h"
#include "ATen/ops/empty.h"
#include "worker/kernels/cpu/attention.h"
#include "worker/rank/ops/attention_call.h"
#include "worker/rank/ops/manual_gradient.h"

namespace gradmesh::rank {
namespace {

using kernels::Attention;

// The kernel takes float32, with any strides but for the last dimension.
at::Tensor AsHeads(const at::Tensor& x) {
  const at::Tensor floats = x.to(at::kFloat);
  return floats.stride(3) == 1 || floats.size(3) == 1 ? floats : floats.contiguous();
}

// The heads of a token lie side by side, as the linear layers before and after want them.
at::Tensor EmptyHeads(const at::Tensor& like, int64_t size) {
  return at::empty({like.size(0), like.size(2), like.size(1), size}, at::kFloat).transpose(1, 2);
}

Attention::Heads HeadsOf(const at::Tensor& x, const Attention::Side& side) {
  return {DataOf<float>(x), side.tokens == nullptr ? x.stride(0) : 0, x.stride(1), x.stride(2)};
}

Attention::Side SideOf(const at::Tensor& x, const AttentionCall::Side& given, int64_t rows) {
  Attention::Side side = {x.size(1), given.length, std::vector(rows, Range{0, given.length}),
                          DataOf<int64_t>(given.tokens)};
  if (side.tokens == nullptr) return side;
  const auto first_of = [&](int64_t row) {
    return std::lower_bound(side.tokens, side.tokens + x.size(2), row * side.length) - side.tokens;
  };
  for (int64_t row = 0; row < rows; ++row) side.entries[row] = {first_of(row), first_of(row + 1)};
  return side;
}

// Holds what both passes of one attention read, without autograd's history.
class HostAttentionPasses {
 public:
  explicit HostAttentionPasses(const AttentionCall& call)
      : inputs_{Detached(call.query), Detached(call.key), Detached(call.value)},
        tokens_{call.queries.tokens, call.keys.tokens},
        mask_(Detached(call.mask)),
        weights_shape_(call.WeightsShape()),
        shape_{.queries = SideOf(call.query, call.queries, call.rows),
               .keys = SideOf(call.key, call.keys, call.rows),
               .size = call.query.size(3),
               .value_size = call.value.size(3),
               .scale = static_cast<float>(call.scale),
               .is_causal = call.causal,
               .dropout_rate = static_cast<float>(call.dropout_rate),
               .dropout_key = call.stream.Key(call.pass)} {
    if (call.dropout_rate == 0) return;
    const Runs part = call.stream.GlobalPart(call.pass.batch, weights_shape_);
    for (int64_t head = 0; head < call.rows * shape_.queries.heads; ++head) {
      const int64_t at = head * call.queries.length * call.keys.length;
      shape_.first_weights.push_back(part.Start(at / part.length()) + at % part.length());
    }
  }

  at::Tensor Forward() {
    const Tensors held = PointAtInputs();
    const at::Tensor result = EmptyHeads(inputs_[0], shape_.value_size);
    kernels::AttentionForward(shape_, HeadsOf(result, shape_.queries));
    return result.to(inputs_[0].scalar_type());
  }

  Tensors Backward(const at::Tensor& gradient) {
    const Tensors held = PointAtInputs();
    const at::Tensor of_result = AsHeads(gradient);
    Tensors found;
    for (const at::Tensor& input : inputs_) found.push_back(EmptyHeads(input, input.size(3)));
    kernels::AttentionBackward(
        shape_, {HeadsOf(of_result, shape_.queries), HeadsOf(found[0], shape_.queries),
                 HeadsOf(found[1], shape_.keys), HeadsOf(found[2], shape_.keys)});
    return found;
  }

 private:
  // Returns the tensors that `shape_` then points into. Float32 copies last for only one pass.
  Tensors PointAtInputs() {
    Tensors held = {AsHeads(inputs_[0]), AsHeads(inputs_[1]), AsHeads(inputs_[2])};
    shape_.query = HeadsOf(held[0], shape_.queries);
    shape_.key = HeadsOf(held[1], shape_.keys);
    shape_.value = HeadsOf(held[2], shape_.keys);
    if (!mask_.defined()) return held;
    const bool is_bias = mask_.scalar_type() != at::kBool;
    const at::Tensor& mask =
        held.emplace_back((is_bias ? mask_.to(at::kFloat) : mask_).expand(weights_shape_));
    if (is_bias) {
      shape_.bias = DataOf<float>(mask);
    } else {
      shape_.allowed = DataOf<bool>(mask);
    }
    std::ranges::copy(mask.strides(), shape_.mask_strides.begin());
    return held;
  }

  Tensors inputs_;
  Tensors tokens_;
  at::Tensor mask_;
  std::vector<int64_t> weights_shape_;
  Attention shape_;
};

}  // namespace

at::Tensor HostAttention(const AttentionCall& call) {
  HostAttentionPasses passes(call);
  at::Tensor result = passes.Forward();
  return WithGradient({call.query, call.key, call.value}, {std::move(result)},
                      [passes = std::move(passes)](const Tensors& gradients) mutable {
                        return passes.Backward(gradients[0]);
                      })[0];
}

}  // namespace gradmesh::rank
