// Implements a batch norm in training, together with the residual sum and the ReLU after it. Each
// pass takes one all-reduce.
#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "ATen/TensorOperators.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/threshold_backward.h"
#include "ATen/ops/var_mean.h"
#include "worker/kernels/cpu/batch_norm.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/ops/kernel_registry.h"
#include "worker/rank/ops/manual_gradient.h"

namespace gradmesh::rank {
namespace {

// Holds one batch norm's tensors with their channels last, and runs its passes over them: on our
// kernels if they are on a CPU, and else on LibTorch's operators. It works without autograd.
class NormPasses {
 public:
  NormPasses(const at::Tensor& x, int64_t axis, bool has_relu)
      : order_(x.dim()), has_relu_(has_relu) {
    // The other dimensions keep the order that they have in memory, which saves a copy.
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, {},
                             [&](int64_t d) { return std::pair(d == axis, -x.stride(d)); });
    x_ = Arranged(x);
  }

  int64_t rows() const { return x_.numel() / x_.size(-1); }

  // These two return float64 sums of [2, channels]; see kernels/cpu/batch_norm.h.
  at::Tensor Moments() const {
    if (x_.is_cpu()) return OnHost([&](double* sums) { kernels::SumMoments(View(), sums); });
    const auto [variance, mean] = at::var_mean(x_, OtherAxes(), /*unbiased=*/false);
    const at::Tensor center = mean.to(at::kDouble);
    return at::stack({center, center.square().add_(variance)}).mul_(rows());
  }

  at::Tensor GradientMoments(const at::Tensor& of_y) const {
    if (x_.is_cpu()) {
      return OnHost(
          [&](double* sums) { kernels::SumGradientMoments(View(), DataOf<float>(of_y), sums); });
    }
    const at::Tensor gradient = BeforeRelu(of_y);
    return at::stack({gradient.sum(OtherAxes()), (x_ - mean_).mul_(gradient).sum(OtherAxes())})
        .to(at::kDouble);
  }

  at::Tensor Normalize(at::Tensor mean, at::Tensor scale, const at::Tensor& shift,
                       const at::Tensor& residual) {
    mean_ = std::move(mean);
    scale_ = std::move(scale);
    const at::Tensor added = residual.defined() ? Arranged(residual) : residual;
    if (x_.is_cpu()) {
      y_ = x_.new_empty(x_.sizes());
      kernels::Normalize(View(), DataOf<float>(shift), DataOf<float>(added));
    } else {
      y_ = shift.addcmul(x_ - mean_, scale_);
      if (added.defined()) y_.add_(added);
      if (has_relu_) y_.relu_();
    }
    return Restored(has_relu_ ? y_ : std::exchange(y_, {}));
  }

  // Returns the gradients of x and, if it is wanted, of the residual.
  Tensors Backward(const at::Tensor& of_y, const at::Tensor& offset, const at::Tensor& slope,
                   bool has_residual) const {
    if (!x_.is_cpu()) {
      const at::Tensor gradient = BeforeRelu(of_y);
      return {Restored((gradient - offset).addcmul_(x_ - mean_, slope, -1).mul_(scale_)),
              Restored(gradient)};
    }
    const at::Tensor of_x = x_.new_empty(x_.sizes());
    const at::Tensor of_residual = has_residual ? x_.new_empty(x_.sizes()) : at::Tensor();
    kernels::NormalizeBackward(View(), DataOf<float>(of_y), DataOf<float>(offset),
                               DataOf<float>(slope), DataOf<float>(of_x),
                               DataOf<float>(of_residual));
    return {Restored(of_x), has_residual ? Restored(of_residual) : of_residual};
  }

  at::Tensor Arranged(const at::Tensor& tensor) const {
    const at::Tensor permuted = Detached(tensor).permute(order_);
    return permuted.is_cpu() ? permuted.contiguous() : permuted;
  }

 private:
  at::Tensor Restored(const at::Tensor& arranged) const {
    std::vector<int64_t> back(order_.size());
    for (int64_t d = 0; d < std::ssize(order_); ++d) back[order_[d]] = d;
    return arranged.permute(back);
  }

  std::vector<int64_t> OtherAxes() const {
    std::vector<int64_t> axes(order_.size() - 1);
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }

  at::Tensor BeforeRelu(const at::Tensor& of_y) const {
    return has_relu_ ? at::threshold_backward(of_y, y_, 0) : of_y;
  }

  kernels::BatchNorm View() const {
    return {
        rows(),    x_.size(-1),      DataOf<float>(x_), DataOf<float>(mean_), DataOf<float>(scale_),
        has_relu_, DataOf<float>(y_)};
  }

  at::Tensor OnHost(absl::FunctionRef<void(double*)> sum) const {
    at::Tensor sums = at::empty({2, x_.size(-1)}, at::kDouble);
    sum(DataOf<double>(sums));
    return sums;
  }

  std::vector<int64_t> order_;
  bool has_relu_;
  at::Tensor x_;
  at::Tensor y_;
  at::Tensor mean_;
  at::Tensor scale_;
};

// Takes a mean over the global batch from this rank's sums.
struct BatchMean {
  at::Tensor operator()(const at::Tensor& sums) const {
    // A dummy batch sends zeros. Multiplying by 0 would not stop a NaN.
    at::Tensor means = is_dummy ? sums.new_zeros(sums.sizes()) : sums / count;
    ThrowIfError(context.AllReduce(context.world(), means));
    return means;
  }

  const RankContext& context;
  bool is_dummy;
  double count;
};

class FusedBatchNormKernel {
 public:
  explicit FusedBatchNormKernel(const Binding& binding)
      : context_(binding.context),
        mean_variable_(binding.shard("moving_mean")),
        variance_variable_(binding.shard("moving_variance")) {}

  at::Tensor operator()(Pass& pass, const at::Tensor& x, const std::optional<at::Tensor>& gamma,
                        const std::optional<at::Tensor>& beta, const at::Tensor& /*moving_mean*/,
                        const at::Tensor& /*moving_variance*/, int64_t axis, double momentum,
                        double epsilon, bool unbiased, const std::optional<at::Tensor>& residual,
                        bool relu) const {
    TORCH_CHECK(mean_variable_ && variance_variable_, "its moving statistics must be variables");
    const Tensors inputs = {x, residual.value_or(at::Tensor()), gamma.value_or(at::Tensor()),
                            beta.value_or(at::Tensor())};
    const int64_t channels = x.size(axis);
    TORCH_CHECK(
        x.dim() > 1 && axis >= 0 && channels > 0 && (!residual || residual->sizes() == x.sizes()),
        "the shapes of its input and its residual do not fit");
    const auto by_channel = [&](const at::Tensor& given, double otherwise) {
      return given.defined() ? Detached(given).reshape({channels}).contiguous()
                             : x.new_full({channels}, otherwise);
    };
    NormPasses passes(x, axis, relu);
    const int64_t count = passes.rows() * pass.batch.global_rows / pass.batch.tensor_rows();
    const BatchMean mean_of = {context_, pass.batch.is_dummy(), static_cast<double>(count)};
    const at::Tensor moments = mean_of(passes.Moments());
    const at::Tensor mean = moments[0].to(at::kFloat);
    const at::Tensor variance = moments[1].sub(moments[0].square()).clamp_min(0).to(at::kFloat);
    const double correction = unbiased ? mean_of.count / std::max(mean_of.count - 1, 1.0) : 1;
    pass.updates.push_back({mean_variable_, mean, momentum});
    pass.updates.push_back({variance_variable_, variance * correction, momentum});
    const at::Tensor inverse = (variance + epsilon).rsqrt();
    at::Tensor y = passes.Normalize(mean, inverse * by_channel(inputs[2], 1),
                                    by_channel(inputs[3], 0), inputs[1]);
    const auto backward = [passes, mean_of, inverse, has_residual = NeedsGradient(inputs[1]),
                           shape = gamma  ? gamma->sizes().vec()
                                   : beta ? beta->sizes().vec()
                                          : std::vector{channels}](const Tensors& gradients) {
      const at::Tensor of_y = passes.Arranged(gradients[0]);
      const at::Tensor sums = passes.GradientMoments(of_y);
      const at::Tensor means = mean_of(sums).to(at::kFloat);
      // The rows of a dummy batch are not among the statistics, and so get no gradient from them.
      if (mean_of.is_dummy) means.zero_();
      Tensors found = passes.Backward(of_y, means[0], means[1] * inverse.square(), has_residual);
      found.push_back((sums[1].to(at::kFloat) * inverse).view(shape));
      found.push_back(sums[0].to(at::kFloat).view(shape));
      return found;
    };
    return WithGradient(inputs, {std::move(y)}, backward)[0];
  }

 private:
  const RankContext& context_;
  const Shard* const mean_variable_;
  const Shard* const variance_variable_;
};

}  // namespace

void AddFusedBatchNormKernel(KernelRegistry& kernels) {
  kernels.Add<FusedBatchNormKernel>("lowered.batch_norm");
}

}  // namespace gradmesh::rank
