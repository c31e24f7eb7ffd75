// Implements the small operators that hold a graph together: constants, sizes, the choice between
// training and evaluation, and facts about the batch.

#include <optional>
#include <variant>

#include "ATen/TensorOperators.h"
#include "ATen/ops/_assert_async.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/arithmetic.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

// Names the first cell of a feature that has this value, if it is one of the feature's extremes;
// the data summary has no other places. That cell may itself be masked.
std::string FirstCellWith(const v1::DataSummary& data, const std::string& feature, double value) {
  const auto summary = data.features().find(feature);
  if (summary == data.features().end()) return "";
  for (const v1::Cell* cell : {&summary->second.smallest(), &summary->second.largest()}) {
    if (cell->value() == value) return absl::StrCat("; the first such cell is ", cell->place());
  }
  return "";
}

class RealPositionsKernel {
 public:
  explicit RealPositionsKernel(const Binding& binding) : feature_(binding.value_id("feature")) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, const c10::IValue& /*feature*/) const {
    const auto feed = pass.batch.feeds.find(feature_);
    if (feed == pass.batch.feeds.end() || !feed->second.real_positions.defined()) {
      return BadInput("its argument must be a feature that holds lists");
    }
    return feed->second.real_positions;
  }

 private:
  const int feature_;
};

struct CheckRangeKernel {
  explicit CheckRangeKernel(const Binding& /*binding*/) {}

  absl::StatusOr<at::Tensor> operator()(Pass& pass, const at::Tensor& x, const at::Scalar& smallest,
                                        const at::Scalar& largest, std::string_view feature,
                                        std::string_view rule) const {
    const at::Tensor values = x.detach();
    const at::Tensor outside = (values < smallest).logical_or(values > largest);
    // Reading the answer would make the host wait for the GPU, so the GPU checks it by itself.
    if (!x.is_cpu()) {
      at::_assert_async(outside.any().logical_not());
    } else if (outside.any().item<bool>()) {
      const auto found = values.masked_select(outside)[0].item<double>();
      return BadInput("found ", FormatNumber(found), ", but ", rule,
                      FirstCellWith(*pass.batch.data, std::string(feature), found));
    }
    return x;
  }
};

// Uploads the numbers once, when the node is bound.
class ConstantKernel {
 public:
  explicit ConstantKernel(const Binding& binding) {
    std::vector<float> values;
    for (const v1::Argument& item : ops::ArgumentOf(binding.node(), "values").list().items()) {
      values.push_back(static_cast<float>(item.real() + static_cast<double>(item.integer())));
    }
    tensor_ = binding.context.device().Upload(std::move(values));
  }

  at::Tensor operator()(Pass& /*pass*/, ListArgument<double> /*values*/) const { return tensor_; }

 private:
  at::Tensor tensor_;
};

// The argument of the other mode has not been computed, and is None.
struct ByModeKernel {
  explicit ByModeKernel(const Binding& /*binding*/) {}

  c10::IValue operator()(Pass& pass, const c10::IValue& training,
                         const c10::IValue& evaluation) const {
    return pass.training ? training : evaluation;
  }
};

absl::StatusOr<c10::IValue> ArithmeticKernel(std::string_view name, const at::Scalar& a,
                                             const at::Scalar& b) {
  const auto unboxed = [](const at::Scalar& x) {
    return x.isFloatingPoint() ? HostNumber(x.toDouble()) : HostNumber(x.toLong());
  };
  const std::optional<HostNumber> result = ComputeOnHost(name, unboxed(a), unboxed(b));
  if (!result) {
    return BadInput("cannot compute ", Quoted(name), " of ", FormatNumber(a.toDouble()), " and ",
                    FormatNumber(b.toDouble()));
  }
  return std::visit([](auto number) { return c10::IValue(number); }, *result);
}

}  // namespace

void AddUtilityKernels(KernelRegistry& kernels) {
  kernels.Add<RealPositionsKernel>("gradmesh.real_positions");
  kernels.Add<CheckRangeKernel>("gradmesh.check_range");
  kernels.Add<ConstantKernel>("gradmesh.constant");
  kernels.Add<ByModeKernel>("gradmesh.by_mode");
  kernels.Add("gradmesh.arithmetic", ArithmeticKernel);
}

}  // namespace gradmesh::rank
