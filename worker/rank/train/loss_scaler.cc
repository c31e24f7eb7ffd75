#include "worker/rank/train/loss_scaler.h"

#include <algorithm>

#include "common/base/status.h"

namespace gradmesh::rank {
namespace {

// An overflow that persists at so small a scale is in the forward pass, where no scale can cure it.
constexpr double kSmallestScale = 0x1p-20;
constexpr double kLargestScale = 0x1p100;

}  // namespace

absl::StatusOr<bool> LossScaler::Unscale(const std::vector<Gradient>& gradients, int64_t step) {
  const Device& device = context_.device();
  const at::Tensor overflows = device.Zeros({}, at::kDouble);
  for (const Gradient& gradient : gradients) {
    gradient.values.mul_(1 / state_.scale());
    device.kernels().CountNonFinite(device.stream(), DataOf<float>(gradient.values),
                                    gradient.values.numel(), DataOf<double>(overflows));
  }
  GM_RETURN_IF_ERROR(context_.AllReduce(context_.world(), overflows));
  GM_ASSIGN_OR_RETURN(const at::Tensor found, context_.ToHost(overflows));
  if (*DataOf<double>(found) == 0) {
    state_.set_finite_steps((state_.finite_steps() + 1) % spec_.dynamic_growth_steps());
    if (state_.finite_steps() == 0) state_.set_scale(std::min(2 * state_.scale(), kLargestScale));
    return true;
  }
  state_.set_scale(state_.scale() / 2);
  state_.set_finite_steps(0);
  state_.set_skipped_steps(state_.skipped_steps() + 1);
  if (state_.scale() >= kSmallestScale) return false;
  return absl::OutOfRangeError(
      absl::StrCat("step ", step,
                   " overflows float16 at any loss scale; use mixed_bfloat16, lower the "
                   "learning rate, or scale the inputs"));
}

}  // namespace gradmesh::rank
