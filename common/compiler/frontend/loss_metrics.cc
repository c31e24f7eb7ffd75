#include "common/compiler/frontend/loss_metrics.h"

#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/job/reflection.h"

namespace gradmesh {

absl::Status CheckMetricsFitLoss(const v1::LossSpec& spec) {
  const v1::Loss& loss = spec.loss();
  const bool sparse = loss.has_sparse_categorical_crossentropy();
  const bool categorical = sparse || loss.has_categorical_crossentropy();
  for (const v1::Metric& metric : spec.metrics()) {
    std::string_view needs;
    if (metric.has_rmse() || metric.has_mae()) {
      if (sparse) needs = "labels that are numbers, not classes";
    } else if (metric.has_top_k_accuracy() || metric.has_perplexity()) {
      if (!categorical) needs = "a categorical cross-entropy";
    } else if (!categorical && !loss.has_binary_crossentropy()) {
      needs = "a cross-entropy";
    } else if (sparse && !metric.has_accuracy()) {
      needs = "labels of 0 and 1, as binary_crossentropy and categorical_crossentropy have";
    }
    if (!needs.empty()) {
      return BadInput("the metric ", KindName(metric), " does not fit the loss ", KindName(loss),
                      "; it needs ", needs);
    }
  }
  return absl::OkStatus();
}

GraphValue Unscaled(const v1::LossSpec& spec, const GraphValue& tensor, GraphBuilder& graph) {
  const auto& scale = graph.SummaryOf(spec.label()).scale();
  if (scale.empty() || spec.metrics().empty()) return tensor;
  GraphValue factors = graph.Call(
      "gradmesh.constant", {{"values", std::vector(scale.begin(), scale.end())}}, {scale.size()});
  const Shape label = graph.FeatureShape(spec.label());
  if (scale.size() > 1 && label.back().varies()) {
    // Items beyond the length of training have the scale of its last position.
    const GraphValue steps = graph.Size(tensor, 1);
    const Dim padded(label.back().size + scale.size(),
                     absl::StrCat(label.back().symbol, "+", scale.size()));
    factors = graph.Op("aten.constant_pad_nd.default",
                       {factors, std::vector<Arg>{0, steps}, *scale.rbegin()}, {padded});
    factors = graph.Op("aten.narrow.default", {factors, 0, 0, steps}, {label.back()});
  }
  if (tensor.rank() > std::ssize(label)) factors = graph.Unsqueeze(factors, -1);
  return graph.Op("aten.mul.Tensor", {tensor, factors}, tensor.shape);
}

}  // namespace gradmesh
