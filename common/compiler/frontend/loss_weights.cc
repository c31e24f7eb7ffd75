#include "common/compiler/frontend/loss_weights.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/class_weights.h"
#include "common/compiler/frontend/data_checks.h"

namespace gradmesh {
namespace {

absl::StatusOr<GraphValue> AddClassWeights(const v1::LossSpec& spec, const v1::DataSpec& data,
                                           const LossClasses& classes, GraphBuilder& graph) {
  if (!classes.ids) {
    return BadInput("class_weight needs a cross-entropy with one class for each loss");
  }
  GM_ASSIGN_OR_RETURN(const std::vector<double> weights,
                      WeightsOfClasses(spec, data.features().at(spec.label()),
                                       graph.SummaryOf(spec.label()), classes.count));
  const GraphValue table = graph.Call("gradmesh.constant", {{"values", weights}}, {classes.count});
  return graph.Op("aten.index.Tensor", {table, std::vector{graph.Cast(*classes.ids, v1::INT64)}},
                  classes.ids->shape);
}

absl::StatusOr<GraphValue> AddSampleWeights(const v1::LossSpec& spec, const v1::DataSpec& data,
                                            const Shape& losses, GraphBuilder& graph) {
  GM_RETURN_IF_ERROR(CheckHoldsNumbers("sample_weight", spec.sample_weight(), data,
                                       graph.SummaryOf(spec.sample_weight())));
  GraphValue weights = graph.Feature(spec.sample_weight());
  const Shape given = weights.shape;
  if (weights.rank() > 1 && given.back() == 1) {
    weights = graph.Op("aten.squeeze.dim", {weights, -1}, WithoutAxis(given, -1), weights.type);
  }
  if (weights.sparse || weights.rank() > std::ssize(losses) ||
      !std::equal(weights.shape.begin(), weights.shape.end(), losses.begin())) {
    return BadInput("the sample_weight ", Quoted(spec.sample_weight()), " has the shape ",
                    FormatShape(given), ", but the losses have ", FormatShape(losses),
                    "; give one weight for each row, or for each loss");
  }
  weights = graph.Cast(weights, v1::FLOAT32);
  while (weights.rank() < std::ssize(losses)) weights = graph.Unsqueeze(weights, -1);
  return weights;
}

}  // namespace

absl::Status AddLossWeights(const v1::LossSpec& spec, const v1::DataSpec& data, const Shape& losses,
                            std::optional<GraphValue> mask, const LossClasses& classes,
                            GraphBuilder& graph, v1::Objective& objective) {
  std::optional<GraphValue> factor;
  const auto include = [&](const GraphValue& tensor) {
    factor = factor ? graph.Op("aten.mul.Tensor", {factor, tensor}, losses) : tensor;
  };
  if (spec.has_sample_weight()) {
    GM_ASSIGN_OR_RETURN(const GraphValue weights, AddSampleWeights(spec, data, losses, graph));
    include(weights);
  }
  if (mask) {
    objective.set_mask(mask->id);
    include(*(mask = graph.Cast(*mask, v1::FLOAT32)));
  }
  const bool weighted_mean = spec.reduction() == "mean_with_sample_weight";
  // `counted` is a reference, so that the divisor of a weighted mean gains the class weights below.
  const std::optional<GraphValue>& counted = weighted_mean ? factor : mask;
  objective.set_has_no_divisor(spec.reduction() == "sum");
  if (factor) objective.set_eval_sample_weight(factor->id);
  if (counted) objective.set_eval_counted(counted->id);
  if (HasClassWeights(spec)) {
    GM_ASSIGN_OR_RETURN(const GraphValue weights, AddClassWeights(spec, data, classes, graph));
    include(weights);
  }
  if (factor) objective.set_sample_weight(factor->id);
  if (counted) objective.set_counted(counted->id);
  return absl::OkStatus();
}

}  // namespace gradmesh
