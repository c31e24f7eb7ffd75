// Our loss operators. Each returns one loss for every position but the last axis, as in Keras.

#include <cmath>
#include <span>

#include "ATen/TensorOperators.h"
#include "ATen/ops/binary_cross_entropy_with_logits.h"
#include "ATen/ops/huber_loss.h"
#include "ATen/ops/mse_loss.h"
#include "common/base/status.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

constexpr double kSmallestProbability = 1e-7;

at::Tensor Clipped(const at::Tensor& probabilities) {
  return probabilities.clamp(kSmallestProbability, 1 - kSmallestProbability);
}

at::Tensor MeanOfLastAxis(const at::Tensor& x) {
  return x.size(-1) == 1 ? x.squeeze(-1) : x.mean(-1);
}

at::Tensor LogProbabilities(const RankContext& context, const at::Tensor& x, bool from_logits,
                            bool is_split) {
  if (!from_logits) return Clipped(x / x.sum(-1, /*keepdim=*/true)).log();
  if (!is_split) return x.log_softmax(-1);
  const at::Tensor largest = x.detach().amax(-1, /*keepdim=*/true).contiguous();
  ThrowIfError(context.group(MeshAxis::kModel)
                   .AllReduce(context.device().stream(), largest.data_ptr(), largest.numel(),
                              comm::Type::kFloat32, comm::Reduction::kMax));
  const at::Tensor shifted = x - largest;
  return shifted -
         SumOver(context, context.group(MeshAxis::kModel), shifted.exp().sum(-1, /*keepdim=*/true))
             .log();
}

// The labels that an exported model computes are first seen here. A GPU's host cannot afford to
// look.
absl::Status CheckLabels(const at::Tensor& labels, int64_t classes) {
  if (!labels.is_cpu()) return absl::OkStatus();
  const at::Tensor flat = labels.contiguous();
  for (const int64_t label : std::span(DataOf<int64_t>(flat), flat.numel())) {
    if (label >= 0 && label < classes) continue;
    return BadInput("found the label ", label, ", but the classes are from 0 to ", classes - 1);
  }
  return absl::OkStatus();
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

Operator BindMae(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, MeanOfLastAxis((stack[0].toTensor() - stack[1].toTensor()).abs()));
  };
}

Operator BindHuber(const Binding& /*binding*/) {
  return [](Pass& /*pass*/, torch::jit::Stack& stack) {
    return Return(stack, MeanOfLastAxis(at::huber_loss(stack[0].toTensor(), stack[1].toTensor(),
                                                       at::Reduction::None, stack[2].toDouble())));
  };
}

// With split classes, these two give what this rank's classes add to the loss.
Operator BindSparseCrossentropy(const Binding& binding) {
  const bool is_split = binding.argument(0).has_split_dimension();
  const int64_t first_class = is_split ? binding.PartOf(binding.argument(0)).begin : 0;
  const int64_t split_classes = binding.argument(0).shape().rbegin()->size();
  return [&context = binding.context, is_split, first_class, split_classes](
             Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor given = stack[1].toTensor().unsqueeze(-1);
    GM_RETURN_IF_ERROR(CheckLabels(given, is_split ? split_classes : stack[0].toTensor().size(-1)));
    const at::Tensor log_p =
        LogProbabilities(context, stack[0].toTensor(), stack[2].toBool(), is_split);
    if (!is_split) return Return(stack, -log_p.gather(-1, given).squeeze(-1));
    const at::Tensor label = given - first_class;
    const at::Tensor nearest = label.clamp(0, log_p.size(-1) - 1);
    const at::Tensor own = log_p.gather(-1, nearest).masked_fill(nearest != label, 0);
    return Return(stack,
                  -own.masked_fill(given != given.clamp(0, split_classes - 1), NAN).squeeze(-1));
  };
}

Operator BindCrossentropy(const Binding& binding) {
  return [&context = binding.context, is_split = binding.argument(0).has_split_dimension()](
             Pass& /*pass*/, torch::jit::Stack& stack) {
    const at::Tensor log_p =
        LogProbabilities(context, stack[0].toTensor(), stack[2].toBool(), is_split);
    return Return(stack, -(log_p * stack[1].toTensor()).sum(-1));
  };
}

}  // namespace gradmesh::rank
