// Our loss operators. Each returns one loss for every position but the last axis, as in Keras.

#include "ATen/TensorOperators.h"
#include "ATen/ops/binary_cross_entropy_with_logits.h"
#include "ATen/ops/mse_loss.h"
#include "worker/rank/interpreter/operator.h"

namespace gradmesh::rank {
namespace {

constexpr double kSmallestProbability = 1e-7;

at::Tensor Clipped(const at::Tensor& probabilities) {
  return probabilities.clamp(kSmallestProbability, 1 - kSmallestProbability);
}

at::Tensor MeanOfLastAxis(const at::Tensor& x) {
  return x.size(-1) == 1 ? x.squeeze(-1) : x.mean(-1);
}

}  // namespace

Operator BindMse(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, MeanOfLastAxis(at::mse_loss(stack[0].toTensor(), stack[1].toTensor(),
                                                     at::Reduction::None)));
  };
}

Operator BindBinaryCrossentropy(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& label = stack[1].toTensor();
    if (stack[2].toBool()) {
      return Return(stack, MeanOfLastAxis(at::binary_cross_entropy_with_logits(
                               stack[0].toTensor(), label, {}, {}, at::Reduction::None)));
    }
    const at::Tensor p = Clipped(stack[0].toTensor());
    return Return(stack, MeanOfLastAxis((label - 1) * (-p).log1p() - label * p.log()));
  };
}

Operator BindSparseCrossentropy(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor& x = stack[0].toTensor();
    const at::Tensor log_p =
        stack[2].toBool() ? x.log_softmax(-1) : Clipped(x / x.sum(-1, /*keepdim=*/true)).log();
    return Return(stack, -log_p.gather(-1, stack[1].toTensor().unsqueeze(-1)).squeeze(-1));
  };
}

}  // namespace gradmesh::rank
