#include "worker/rank/training/scores.h"

#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "common/base/status.h"
#include "common/job/reflection.h"

namespace gradmesh::rank {
namespace {

at::Tensor SumAndCount(const at::Tensor& x) {
  at::Tensor sums = x.new_full({2}, x.numel(), x.options().dtype(at::kDouble));
  sums[0] = x.sum(at::kDouble);
  return sums;
}

at::Tensor MetricSums(const v1::Metric& metric, const at::Tensor& prediction,
                      const at::Tensor& label) {
  if (metric.has_rmse()) return SumAndCount((prediction - label).square());
  if (metric.has_mae()) return SumAndCount((prediction - label).abs());
  if (label.dim() < prediction.dim()) return SumAndCount(prediction.argmax(-1) == label);
  return SumAndCount((prediction > 0.5) == label);
}

double Mean(const double* sums) { return sums[1] == 0 ? 0 : sums[0] / sums[1]; }

}  // namespace

Gradients LossGradients(const v1::Graph& graph, const Batch& batch, const Tape& tape) {
  Gradients gradients;
  for (const v1::Objective& objective : graph.objectives()) {
    const at::Tensor losses = tape.At(objective.losses());
    const int64_t count = losses.numel() / batch.tensor_rows() * batch.global_rows;
    at::Tensor gradient =
        losses.new_full(losses.sizes(), batch.is_filler() ? 0 : objective.weight() / count);
    if (objective.has_sample_weight()) gradient.mul_(tape.At(objective.sample_weight()));
    const auto [entry, is_new] = gradients.try_emplace(objective.losses(), gradient);
    if (!is_new) entry->second.add_(gradient);
  }
  return gradients;
}

void Scores::Add(const Tape& tape) {
  size_t next = 0;
  const auto add = [&](const at::Tensor& sums) {
    if (tape.is_filler) sums.zero_();
    if (next == sums_.size()) {
      sums_.push_back(sums);
    } else {
      sums_[next].add_(sums);
    }
    ++next;
  };
  for (const v1::Objective& objective : graph_.objectives()) {
    const at::Tensor losses = tape.At(objective.losses());
    add(SumAndCount(objective.has_sample_weight() ? losses * tape.At(objective.sample_weight())
                                                  : losses));
    if (!with_metrics_) continue;
    for (const v1::Metric& metric : objective.metrics()) {
      add(MetricSums(metric, tape.At(objective.prediction()), tape.At(objective.label())));
    }
  }
}

absl::StatusOr<v1::EvalRecord> Scores::Finish(const at::Tensor& penalty) const {
  std::vector<at::Tensor> parts = sums_;
  parts.push_back(penalty.view({1}));
  at::Tensor totals = at::cat(parts);
  GM_RETURN_IF_ERROR(site_.AllReduce(v1::DATA_AND_MODEL, totals));
  totals = totals.cpu();

  const double* cursor = DataOf<double>(totals);
  auto part = parts.begin();
  const auto next_sums = [&] { return std::exchange(cursor, cursor + (part++)->numel()); };
  v1::EvalRecord record;
  v1::EvalRecord::Entry& loss = *record.add_metrics();
  loss.set_name("loss");
  for (const v1::Objective& objective : graph_.objectives()) {
    loss.set_value(loss.value() + objective.weight() * Mean(next_sums()));
    if (!with_metrics_) continue;
    const std::string prefix = graph_.objectives_size() > 1 ? objective.name() + "_" : "";
    for (const v1::Metric& metric : objective.metrics()) {
      const double mean = Mean(next_sums());
      v1::EvalRecord::Entry& entry = *record.add_metrics();
      entry.set_name(prefix + KindName(metric));
      entry.set_value(metric.has_rmse() ? std::sqrt(mean) : mean);
    }
  }
  loss.set_value(loss.value() + *next_sums());
  return record;
}

}  // namespace gradmesh::rank
