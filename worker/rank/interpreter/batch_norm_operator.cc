#include "ATen/TensorOperators.h"
#include "ATen/core/grad_mode.h"
#include "worker/rank/interpreter/linear_map.h"
#include "worker/rank/interpreter/operator.h"
#include "worker/rank/variables/pieces.h"

namespace gradmesh::rank {
namespace {

// Means over all axes but one, and over the real rows and steps of all ranks.
class GlobalMean {
 public:
  GlobalMean(const Site& site, const Batch& batch, const at::Tensor& x,
             const std::optional<at::Tensor>& mask, int64_t axis)
      : site_(site), share_(batch.is_filler() ? 0 : 1) {
    for (int64_t d = 0; d < x.dim(); ++d) {
      if (d != axis) axes_.push_back(d);
    }
    if (mask) weights_ = mask->unsqueeze(-1).to(x.scalar_type());
    count_ =
        mask ? Total(weights_.expand_as(x)).clamp_min(1)
             : x.new_full({}, x.numel() / x.size(axis) / batch.tensor_rows() * batch.global_rows);
  }

  at::Tensor operator()(const at::Tensor& x) const {
    return Total(weights_.defined() ? x * weights_ : x) / count_;
  }

 private:
  at::Tensor Total(const at::Tensor& x) const {
    return SumOver(site_, v1::DATA_AND_MODEL, x.sum(axes_, /*keepdim=*/true) * share_);
  }

  const Site& site_;
  const int share_;
  std::vector<int64_t> axes_;
  at::Tensor weights_;
  at::Tensor count_;
};

void Follow(const Shard* moving, const at::Tensor& newest, double momentum) {
  TORCH_CHECK(moving != nullptr, "its moving statistics must be variables");
  const at::NoGradGuard no_grad;
  moving->values().lerp_(InArray(newest.flatten(), moving->box()), 1 - momentum);
}

}  // namespace

Operator BindBatchNorm(const Binding& binding) {
  return [&site = binding.site, moving_mean = binding.shard(3), moving_variance = binding.shard(4)](
             Pass& pass, torch::jit::Stack& stack) {
    const at::Tensor& x = stack[0].toTensor();
    const int64_t axis = stack[6].toInt();
    std::vector<int64_t> shape(x.dim(), 1);
    shape.at(axis) = -1;
    const auto argument = [&](int i) { return stack[i].toTensor().view(shape); };

    const bool uses_batch = pass.training && !stack[9].toBool();
    at::Tensor centered;
    at::Tensor variance;
    if (uses_batch) {
      const GlobalMean mean_of(site, pass.batch, x, stack[5].toOptional<at::Tensor>(), axis);
      const at::Tensor mean = mean_of(x);
      centered = x - mean;
      variance = mean_of(centered.square());
      Follow(moving_mean, mean, stack[7].toDouble());
      Follow(moving_variance, variance, stack[7].toDouble());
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
