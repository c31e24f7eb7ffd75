#include "common/compiler/layers/layer_call.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/initializers.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh {

absl::Status LayerCall::ExpectInputs(int least, int most) const {
  const auto count = static_cast<int>(inputs_.size());
  if (count >= least && count <= most) return absl::OkStatus();
  const int limit = count < least ? least : most;
  return BadInput("it takes ",
                  least == most   ? ""
                  : count < least ? "at least "
                                  : "at most ",
                  Counted(limit, "input"), ", but has ", count);
}

absl::Status LayerCall::ExpectDense(int index) const {
  if (!inputs_[index].sparse) return absl::OkStatus();
  return BadInput("its input ", DescribeInput(index),
                  " is sparse, and only a dense layer takes sparse input");
}

absl::StatusOr<GraphValue> LayerCall::Floats(int index, int least_rank) const {
  const GraphValue& input = inputs_[index];
  GM_RETURN_IF_ERROR(ExpectDense(index));
  if (input.rank() < least_rank) {
    return BadInput("it needs input of at least ", least_rank, " dimensions, but got ",
                    DescribeInput(index),
                    input.type == v1::INT64 ? "; give ids to an embedding layer first" : "");
  }
  return graph_.Cast(input, v1::FLOAT32);
}

absl::StatusOr<GraphValue> LayerCall::OnlyInput(int least_rank) const {
  GM_RETURN_IF_ERROR(ExpectInputs(1, 1));
  return Floats(0, least_rank);
}

absl::StatusOr<std::vector<GraphValue>> LayerCall::MergedInputs() const {
  GM_RETURN_IF_ERROR(ExpectInputs(2, INT_MAX));
  std::vector<GraphValue> terms(inputs_.size());
  for (int i = 0; i < std::ssize(terms); ++i) {
    GM_ASSIGN_OR_RETURN(terms[i], Floats(i, inputs_[i].feature.empty() ? 1 : 2));
  }
  return terms;
}

absl::StatusOr<GraphValue> LayerCall::SpatialInput(int axes) const {
  GM_ASSIGN_OR_RETURN(GraphValue x, OnlyInput());
  if (x.rank() == axes + 2) return x;
  return BadInput("it needs input of shape [B, ", axes == 1 ? "steps" : "height, width",
                  ", channels], but got ", DescribeInput(0));
}

absl::StatusOr<GraphValue> LayerCall::OnlyInputAsItIs() const {
  GM_RETURN_IF_ERROR(ExpectInputs(1, 1));
  GM_RETURN_IF_ERROR(ExpectDense(0));
  return inputs_[0];
}

std::string LayerCall::DescribeInput(int index) const {
  return absl::StrCat(Quoted(use_.inputs(index)), " with shape ",
                      FormatShape(inputs_[index].shape));
}

absl::StatusOr<int> LayerCall::Axis(int index, int axis) const {
  const int rank = inputs_[index].rank();
  const int resolved = axis < 0 ? axis + rank : axis;
  if (resolved >= 1 && resolved < rank) return resolved;
  return BadInput("axis ", axis, " does not fit ", DescribeInput(index), "; it must be from 1 to ",
                  rank - 1, ", or count from the end, because axis 0 holds the rows");
}

absl::StatusOr<std::vector<int>> LayerCall::Axes(int index, std::span<const int32_t> axes) const {
  std::vector<int> resolved;
  for (const int given : axes) {
    GM_ASSIGN_OR_RETURN(const int axis, Axis(index, given));
    if (std::ranges::count(resolved, axis) == 0) resolved.push_back(axis);
  }
  std::ranges::sort(resolved);
  return resolved;
}

void LayerCall::PublishState(std::string_view name, const GraphValue& state) const {
  states_[absl::StrCat(use_.name(), ".", name)] = state;
}

absl::StatusOr<int64_t> LayerCall::FixedSize(int index, int axis) const {
  const GraphValue& input = inputs_[index];
  const Dim& dim = input.shape[axis < 0 ? axis + input.rank() : axis];
  if (!dim.varies()) return dim.size;
  return BadInput("in its input ", DescribeInput(index), ", the size ", dim.symbol,
                  " varies from row to row, but it must not; give the feature a \"length\"");
}

void LayerCall::WarnIfMasked() const {
  if (inputs_[0].mask < 0 || padding::IsPadded(graph_, inputs_[0].shape[1])) return;
  graph_.Warn(absl::StrCat("layer ", Quoted(use_.name()),
                           " drops the mask of its input, so padding counts as data"));
}

void LayerCall::AddActivityPenalty(const GraphValue& output,
                                   const v1::Regularizer& regularizer) const {
  for (const auto& [op, factor] : {std::pair{"aten.abs.default", regularizer.l1()},
                                   {"aten.square.default", regularizer.l2()}}) {
    if (factor == 0) continue;
    // Under time_distributed, the padded steps are among the rows.
    padding::NeedEqualLengths(graph_, output.shape[0]);
    // The terms are summed within a row, so that the divisor is the number of rows.
    const GraphValue terms = graph_.Op(op, {padding::Fill(graph_, output, 0)}, output.shape);
    std::vector<int> axes(output.rank() - 1);
    std::iota(axes.begin(), axes.end(), 1);
    graph_.AddObjective(graph_.Op("aten.sum.dim_IntList", {terms, axes}, {output.shape[0]}),
                        factor);
  }
}

absl::StatusOr<std::optional<GraphValue>> LayerCall::WeightIf(bool wanted, std::string_view name,
                                                              const std::vector<int64_t>& shape,
                                                              const WeightOptions& options) const {
  if (!wanted) return std::nullopt;
  GM_ASSIGN_OR_RETURN(GraphValue weight, Weight(name, shape, options));
  return weight;
}

absl::StatusOr<GraphValue> LayerCall::Weight(std::string_view name,
                                             const std::vector<int64_t>& shape,
                                             const WeightOptions& options) const {
  if ((options.initializer.has_orthogonal() && shape.size() < 2) ||
      (options.initializer.has_identity() && shape.size() != 2)) {
    return BadInput("its ", name, " has the shape ", FormatShape(shape),
                    ", but that initializer is for a matrix");
  }
  constexpr double kMostElements = 1e15;
  double elements = 1;
  for (const int64_t size : shape) elements *= static_cast<double>(size);
  if (elements > kMostElements) {
    return BadInput("its ", name, " would have the shape ", FormatShape(shape),
                    ", and the limit is 1e15 elements");
  }
  v1::Variable variable;
  variable.set_trainable(trainable() && options.trainable);
  const std::span<const int64_t> sizes = shape;
  const int inputs = options.input_dimensions;
  *variable.mutable_fill() = FillOf(
      options.initializer,
      inputs == 0 ? shape
                  : std::vector{Product(sizes.first(inputs)), Product(sizes.subspan(inputs))});
  variable.mutable_fill()->set_ones_begin(options.ones.begin);
  variable.mutable_fill()->set_ones_end(options.ones.end);
  variable.set_l1(options.regularizer.l1());
  variable.set_l2(options.regularizer.l2());
  return AddVariable(name, shape, std::move(variable));
}

absl::StatusOr<GraphValue> LayerCall::LoadedVariable(std::string_view name,
                                                     const std::vector<int64_t>& shape) const {
  return AddVariable(name, shape, {});
}

absl::StatusOr<GraphValue> LayerCall::AddVariable(std::string_view name,
                                                  const std::vector<int64_t>& shape,
                                                  v1::Variable variable) const {
  variable.set_name(absl::StrCat(owner_.name(), "/", name));
  variable.set_type(v1::FLOAT32);
  variable.mutable_shape()->Assign(shape.begin(), shape.end());
  GraphValue weight = graph_.Variable(variable);
  if (weight.shape == Shape(shape.begin(), shape.end())) return weight;
  return BadInput("it reuses ", Quoted(variable.name()), " with shape ", FormatShape(weight.shape),
                  ", but its input ", DescribeInput(0), " needs ", FormatShape(shape));
}

}  // namespace gradmesh
