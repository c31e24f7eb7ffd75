// Implements the losses. As in Keras, each reduces only the last axis.

#include <cmath>
#include <span>

#include "ATen/TensorOperators.h"
#include "ATen/ops/binary_cross_entropy_with_logits.h"
#include "ATen/ops/huber_loss.h"
#include "ATen/ops/mse_loss.h"
#include "common/base/status.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/labels.h"
#include "worker/rank/ops/linear_map.h"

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

at::Tensor MseKernel(const at::Tensor& prediction, const at::Tensor& label) {
  return MeanOfLastAxis(at::mse_loss(prediction, label, at::Reduction::None));
}

at::Tensor MaeKernel(const at::Tensor& prediction, const at::Tensor& label) {
  return MeanOfLastAxis((prediction - label).abs());
}

at::Tensor HuberKernel(const at::Tensor& prediction, const at::Tensor& label, double delta) {
  return MeanOfLastAxis(at::huber_loss(prediction, label, at::Reduction::None, delta));
}

at::Tensor BinaryCrossentropyKernel(const at::Tensor& x, const at::Tensor& label,
                                    bool from_logits) {
  if (from_logits) {
    return MeanOfLastAxis(
        at::binary_cross_entropy_with_logits(x, label, {}, {}, at::Reduction::None));
  }
  const at::Tensor p = Clipped(x);
  return MeanOfLastAxis((label - 1) * (-p).log1p() - label * p.log());
}

// If tensor parallelism has sharded the classes, this kernel and the next return only the term that
// this rank's classes add to the loss.
class CrossentropyKernel {
 public:
  explicit CrossentropyKernel(const Binding& binding)
      : context_(binding.context), is_split_(binding.value("x").has_split_dimension()) {}

  at::Tensor operator()(Pass& /*pass*/, const at::Tensor& x, const at::Tensor& label,
                        bool from_logits) const {
    return -(LogProbabilities(context_, x, from_logits, is_split_) * label).sum(-1);
  }

 private:
  const RankContext& context_;
  const bool is_split_;
};

class SparseCrossentropyKernel {
 public:
  explicit SparseCrossentropyKernel(const Binding& binding)
      : context_(binding.context), is_split_(binding.value("x").has_split_dimension()) {
    if (!is_split_) return;
    first_class_ = binding.PartOf(binding.value("x")).begin;
    all_classes_ = binding.value("x").shape().rbegin()->size();
  }

  absl::StatusOr<at::Tensor> operator()(Pass& /*pass*/, const at::Tensor& x,
                                        const at::Tensor& label, bool from_logits) const {
    const at::Tensor given = label.unsqueeze(-1);
    GM_RETURN_IF_ERROR(CheckLabels(given, is_split_ ? all_classes_ : x.size(-1)));
    const at::Tensor log_p = LogProbabilities(context_, x, from_logits, is_split_);
    if (!is_split_) return -log_p.gather(-1, given).squeeze(-1);
    const at::Tensor local = given - first_class_;
    const at::Tensor nearest = local.clamp(0, log_p.size(-1) - 1);
    const at::Tensor own = log_p.gather(-1, nearest).masked_fill(nearest != local, 0);
    return -own.masked_fill(given != given.clamp(0, all_classes_ - 1), NAN).squeeze(-1);
  }

 private:
  const RankContext& context_;
  const bool is_split_;
  int64_t first_class_ = 0;
  int64_t all_classes_ = 0;
};

}  // namespace

absl::Status CheckLabels(const at::Tensor& labels, int64_t classes) {
  if (!labels.is_cpu()) return absl::OkStatus();
  const at::Tensor flat = labels.contiguous();
  for (const int64_t label : std::span(DataOf<int64_t>(flat), flat.numel())) {
    if (label >= 0 && label < classes) continue;
    return BadInput("found the label ", label, ", but the classes are from 0 to ", classes - 1);
  }
  return absl::OkStatus();
}

void AddLossKernels(KernelRegistry& kernels) {
  kernels.Add("gradmesh.mse", MseKernel);
  kernels.Add("gradmesh.mae", MaeKernel);
  kernels.Add("gradmesh.huber", HuberKernel);
  kernels.Add("gradmesh.binary_crossentropy", BinaryCrossentropyKernel);
  kernels.Add<CrossentropyKernel>("gradmesh.categorical_crossentropy");
  kernels.Add<SparseCrossentropyKernel>("gradmesh.sparse_categorical_crossentropy");
}

}  // namespace gradmesh::rank
