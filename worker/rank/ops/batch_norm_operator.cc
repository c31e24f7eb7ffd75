#include "ATen/TensorOperators.h"
#include "worker/rank/ops/linear_map.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

// Means over all axes but one, and over the real rows and steps of all ranks.
class GlobalMean {
 public:
  GlobalMean(const RankContext& context, const Batch& batch, const at::Tensor& x,
             const std::optional<at::Tensor>& mask, int64_t axis)
      : context_(context), is_filler_(batch.is_filler()) {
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
    if (!is_filler_) return SumOver(context_, context_.world(), own);
    // A filler sends zeros both ways. Multiplying by 0 would not stop a NaN.
    const auto zeros = [](const at::Tensor& t) { return t.new_zeros(t.sizes()); };
    const auto copy = [](const at::Tensor& t) { return t.clone(); };
    return ApplyLinearMap(SumOver(context_, context_.world(), ApplyLinearMap(own, zeros, zeros)),
                          copy, zeros);
  }

  const RankContext& context_;
  const bool is_filler_;
  std::vector<int64_t> axes_;
  at::Tensor weights_;
  at::Tensor count_;
};

}  // namespace

Operator BindBatchNorm(const Binding& binding) {
  return [&context = binding.context, moving_mean = binding.shard(3),
          moving_variance = binding.shard(4)](Pass& pass, torch::jit::Stack& stack) {
    const at::Tensor& x = stack[0].toTensor();
    const int64_t axis = stack[6].toInt();
    std::vector<int64_t> shape(x.dim(), 1);
    shape.at(axis) = -1;
    const auto argument = [&](int i) { return stack[i].toTensor().view(shape); };

    const bool uses_batch = pass.training && !stack[9].toBool();
    at::Tensor centered;
    at::Tensor variance;
    if (uses_batch) {
      const GlobalMean mean_of(context, pass.batch, x, stack[5].toOptional<at::Tensor>(), axis);
      const at::Tensor mean = mean_of(x);
      centered = x - mean;
      variance = mean_of(centered.square());
      TORCH_CHECK(moving_mean && moving_variance, "its moving statistics must be variables");
      const double momentum = stack[7].toDouble();
      const at::Tensor spread = stack[10].toBool() ? mean_of.Unbiased(variance.detach()) : variance;
      pass.updates.push_back({moving_mean, mean.detach().flatten(), momentum});
      pass.updates.push_back({moving_variance, spread.detach().flatten(), momentum});
    } else {
      centered = x - argument(3);
      variance = argument(4);
    }
    at::Tensor scale = (variance + stack[8].toDouble()).rsqrt();
    if (!stack[1].isNone()) scale = scale * argument(1);
    return Return(stack,
                  stack[2].isNone() ? centered * scale : argument(2).addcmul(centered, scale));
  };
}

}  // namespace gradmesh::rank
