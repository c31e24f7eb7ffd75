#include "common/compiler/frontend/loss_targets.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/data_checks.h"
#include "common/compiler/frontend/ignored_labels.h"
#include "common/compiler/layers/padding.h"
#include "common/job/reflection.h"

namespace gradmesh {

absl::StatusOr<GraphValue> LossTargets::AddLabels(const Shape& wanted, v1::DataType type) {
  GraphValue label = graph_.Feature(spec_.label());
  if (label.sparse) return BadInput("the label ", Quoted(spec_.label()), " must not be sparse");
  if (label.shape == Appended(wanted, 1)) {
    label = graph_.Op("aten.squeeze.dim", {label, -1}, wanted, label.type);
  } else if (Appended(label.shape, 1) == wanted) {
    label = graph_.Unsqueeze(label, -1);
  } else if (label.shape != wanted) {
    return BadInput("the label ", Quoted(spec_.label()), " has the shape ",
                    FormatShape(label.shape), ", but for ", DescribeOutput(spec_, output_.shape),
                    ", ", KindName(spec_.loss()), " needs ", FormatShape(wanted));
  }
  const bool is_class = type == v1::INT64;
  GM_RETURN_IF_ERROR(AddMask(is_class ? wanted : WithoutAxis(wanted, -1)));
  label = graph_.Cast(label, type);
  if (const std::optional<int64_t> ignored = IgnoredLabel(spec_, data_, graph_.graph())) {
    JoinMask(graph_.Op("aten.ne.Scalar", {label, *ignored}, wanted, v1::BOOL));
    masks_data_ = true;
  }
  const v1::FeatureSummary& summary = graph_.SummaryOf(spec_.label());
  const bool some_are_masked = masks_data_ || (mask_ && summary.pad_value() != 0);
  GM_RETURN_IF_ERROR(CheckLabels(spec_, output_.shape, summary, some_are_masked));
  if (!some_are_masked) return label;
  const GraphValue counts = is_class ? *mask_ : graph_.Unsqueeze(*mask_, -1);
  label = graph_.Op("aten.where.ScalarOther", {counts, label, 0}, wanted, type);
  const std::optional<LabelRange> range =
      RangeOfLabels(spec_, output_.shape, summary, some_are_masked);
  if (!range) return label;
  return graph_.Call("gradmesh.check_range",
                     {{"x", label},
                      {"smallest", range->smallest},
                      {"largest", range->largest},
                      {"feature", spec_.label()},
                      {"rule", range->rule}},
                     wanted, type);
}

absl::Status LossTargets::AddMask(const Shape& losses) {
  const std::optional<GraphValue> of_layers = graph_.MaskOf(output_);
  if (of_layers && of_layers->shape == losses) JoinMask(*of_layers);
  if (given_mask_) {
    GraphValue mask = *given_mask_;
    if (mask.sparse || (mask.shape != losses && mask.shape != Appended(losses, 1))) {
      return BadInput("the mask has the shape ", FormatShape(mask.shape), ", but the losses have ",
                      FormatShape(losses));
    }
    mask = graph_.Op("aten.ne.Scalar", {mask, 0}, mask.shape, v1::BOOL);
    if (mask.shape != losses) mask = graph_.Op("aten.squeeze.dim", {mask, -1}, losses, v1::BOOL);
    JoinMask(mask);
  }
  masks_data_ = mask_.has_value();
  // A module that reshapes its losses and masks them itself has left its padding out.
  if (given_mask_ && !padding::HasKnownLengths(graph_, losses)) return absl::OkStatus();
  if (!losses.empty()) padding::NeedEqualLengths(graph_, losses[0]);
  mask_ = padding::Mask(graph_, losses, mask_);
  return absl::OkStatus();
}

void LossTargets::JoinMask(const GraphValue& mask) {
  mask_ = mask_ ? graph_.Op("aten.logical_and.default", {mask_, mask}, mask.shape, v1::BOOL) : mask;
}

}  // namespace gradmesh
