// Implements batch normalization over the global batch, like PyTorch's SyncBatchNorm.

#include "ATen/TensorOperators.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/linear_map.h"

namespace gradmesh::rank {
namespace {

// Takes means over all axes but one, and over the real rows and steps of a group of ranks.
class GlobalMean {
 public:
  GlobalMean(const RankContext& context, comm::Communicator& group, const Batch& batch,
             const at::Tensor& x, const std::optional<at::Tensor>& mask, int64_t axis)
      : context_(context), group_(group), is_dummy_(batch.is_dummy()) {
    for (int64_t d = 0; d < x.dim(); ++d) {
      if (d != axis) axes_.push_back(d);
    }
    if (mask) weights_ = mask->unsqueeze(-1).to(x.scalar_type());
    count_ =
        mask ? Total(weights_.expand_as(x)).clamp_min(1)
             : x.new_full({}, x.numel() / x.size(axis) * batch.global_rows / batch.tensor_rows());
  }

  at::Tensor operator()(const at::Tensor& x) const {
    return Total(weights_.defined() ? x * weights_ : x) / count_;
  }

  at::Tensor Unbiased(const at::Tensor& variance) const {
    return variance * count_ / (count_ - 1).clamp_min(1);
  }

 private:
  at::Tensor Total(const at::Tensor& x) const {
    const at::Tensor own = x.sum(axes_, /*keepdim=*/true);
    if (!is_dummy_) return SumOver(context_, group_, own);
    // A dummy batch sends zeros both ways. Multiplying by 0 would not stop a NaN.
    const auto zeros = [](const at::Tensor& t) { return t.new_zeros(t.sizes()); };
    const auto copy = [](const at::Tensor& t) { return t.clone(); };
    return ApplyLinearMap(SumOver(context_, group_, ApplyLinearMap(own, zeros, zeros)), copy,
                          zeros);
  }

  const RankContext& context_;
  comm::Communicator& group_;
  const bool is_dummy_;
  std::vector<int64_t> axes_;
  at::Tensor weights_;
  at::Tensor count_;
};

class BatchNormKernel {
 public:
  explicit BatchNormKernel(const Binding& binding)
      : context_(binding.context),
        group_(binding.node().is_global() ? context_.group(AxisSet()) : context_.world()),
        mean_variable_(binding.shard("moving_mean")),
        variance_variable_(binding.shard("moving_variance")) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, const std::optional<at::Tensor>& gamma,
                        const std::optional<at::Tensor>& beta, const at::Tensor& moving_mean,
                        const at::Tensor& moving_variance, const std::optional<at::Tensor>& mask,
                        int64_t axis, double momentum, double epsilon, bool frozen,
                        bool unbiased) const {
    std::vector<int64_t> shape(x.dim(), 1);
    shape.at(axis) = -1;
    at::Tensor centered;
    at::Tensor variance;
    if (pass.training && !frozen) {
      const GlobalMean mean_of(context_, group_, pass.batch, x, mask, axis);
      const at::Tensor mean = mean_of(x);
      centered = x - mean;
      variance = mean_of(centered.square());
      TORCH_CHECK(mean_variable_ && variance_variable_, "its moving statistics must be variables");
      const at::Tensor spread = unbiased ? mean_of.Unbiased(variance.detach()) : variance;
      pass.updates.push_back({mean_variable_, mean.detach().flatten(), momentum});
      pass.updates.push_back({variance_variable_, spread.detach().flatten(), momentum});
    } else {
      centered = x - moving_mean.view(shape);
      variance = moving_variance.view(shape);
    }
    at::Tensor scale = (variance + epsilon).rsqrt();
    if (gamma) scale = scale * gamma->view(shape);
    return beta ? beta->view(shape).addcmul(centered, scale) : centered * scale;
  }

 private:
  const RankContext& context_;
  // A global node has the rows of all ranks already, so its group has only this rank.
  comm::Communicator& group_;
  const Shard* const mean_variable_;
  const Shard* const variance_variable_;
};

}  // namespace

void AddBatchNormKernel(KernelRegistry& kernels) {
  kernels.Add<BatchNormKernel>("gradmesh.batch_norm");
}

}  // namespace gradmesh::rank
