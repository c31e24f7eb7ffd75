// Our operators that look at how a batch was read: its padding, and the range of its values.

#include "ATen/TensorOperators.h"
#include "ATen/ops/_assert_async.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {
namespace {

// Only the places of a feature's extremes are known. The first such cell may itself be masked.
std::string FirstCellWith(const v1::DataSummary& data, const std::string& feature, double value) {
  const auto summary = data.features().find(feature);
  if (summary == data.features().end()) return "";
  for (const v1::Cell* cell : {&summary->second.smallest(), &summary->second.largest()}) {
    if (cell->value() == value) return absl::StrCat("; the first such cell is ", cell->place());
  }
  return "";
}

}  // namespace

Operator BindRealPositions(const Binding& binding) {
  return [value = binding.node().arguments(0).value()](Pass& pass, torch::jit::Stack& stack) {
    const auto feed = pass.batch.feeds.find(value);
    if (feed == pass.batch.feeds.end() || !feed->second.real_positions.defined()) {
      return BadInput("its argument must be a feature that holds lists");
    }
    return Return(stack, feed->second.real_positions);
  };
}

Operator BindCheckRange(const Binding& /*binding*/) {
  return [](Pass& pass, torch::jit::Stack& stack) {
    const at::Tensor x = stack[0].toTensor().detach();
    const at::Tensor outside = (x < stack[1].toScalar()).logical_or(x > stack[2].toScalar());
    // A GPU's host cannot afford to wait for the answer.
    if (!x.is_cpu()) {
      at::_assert_async(outside.any().logical_not());
    } else if (outside.any().item<bool>()) {
      const auto found = x.masked_select(outside)[0].item<double>();
      return BadInput("found ", FormatNumber(found), ", but ", stack[4].toStringRef(),
                      FirstCellWith(*pass.batch.data, stack[3].toStringRef(), found));
    }
    return Return(stack, stack[0]);
  };
}

}  // namespace gradmesh::rank
