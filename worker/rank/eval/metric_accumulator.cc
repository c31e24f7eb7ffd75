#include "worker/rank/eval/metric_accumulator.h"

#include <algorithm>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "common/base/status.h"
#include "worker/rank/eval/metrics.h"

namespace gradmesh::rank {

absl::Status MetricAccumulator::Add(const Tape& tape) {
  size_t next = 0;
  const auto add = [&](const at::Tensor& sums) {
    if (tape.pass.batch.is_dummy()) sums.zero_();
    if (next == sums_.size()) {
      sums_.push_back(sums);
    } else {
      sums_[next].add_(sums);
    }
    ++next;
  };
  for (const v1::Objective& objective : graph_.objectives()) {
    add(LossSums(objective, tape));
    if (training_) continue;
    for (const v1::Metric& metric : objective.metrics()) {
      const MetricInputs inputs = MetricInputs::Of(objective, metric, tape);
      if (!NeedsRanking(metric)) {
        add(MetricSums(metric, inputs));
        continue;
      }
      auto& [ranked_metric, ranking] = rankings_[next];
      ranked_metric = &metric;
      if (!tape.pass.batch.is_dummy()) GM_RETURN_IF_ERROR(ranking.Add(context_, inputs.AsBinary()));
      add(context_.device().Zeros({1}, at::kDouble));
    }
  }
  return absl::OkStatus();
}

absl::Status MetricAccumulator::Finish(const at::Tensor& penalty,
                                       const std::vector<at::Tensor>& extra_sums) {
  for (auto& [position, ranked] : rankings_) {
    // Only rank 0 gets any scores, so the others add 0.
    GM_ASSIGN_OR_RETURN(const std::vector<double> histograms, ranked.second.Finish(context_));
    sums_[position].fill_(MetricValue(*ranked.first, histograms));
  }
  sums_.push_back(penalty.view({1}));
  for (const at::Tensor& extra : extra_sums) sums_.push_back(extra.view({1}));
  extra_sum_count_ = extra_sums.size();
  const at::Tensor totals = at::cat(sums_);
  GM_RETURN_IF_ERROR(context_.AllReduce(context_.world(), totals));
  totals_ = context_.device().StartDownload(totals);
  return absl::OkStatus();
}

absl::StatusOr<v1::EvalRecord> MetricAccumulator::Read() const {
  GM_ASSIGN_OR_RETURN(const at::Tensor totals, context_.Await(totals_));
  const double* cursor = DataOf<double>(totals);
  auto part = sums_.begin();
  const auto next_sums = [&] {
    const std::span sums(cursor, (part++)->numel());
    cursor += sums.size();
    return sums;
  };
  v1::EvalRecord record;
  v1::EvalRecord::Entry& loss = *record.add_metrics();
  loss.set_name("loss");
  for (const v1::Objective& objective : graph_.objectives()) {
    const std::span sums = next_sums();
    loss.set_value(loss.value() +
                   objective.weight() * Ratio(sums[0], objective.has_no_divisor() ? 1 : sums[1]));
    if (training_) continue;
    for (const v1::Metric& metric : objective.metrics()) {
      v1::EvalRecord::Entry& entry = *record.add_metrics();
      entry.set_name(objective.prefix() + metric.name());
      entry.set_value(NeedsRanking(metric) ? next_sums()[0] : MetricValue(metric, next_sums()));
    }
  }
  loss.set_value(loss.value() + next_sums()[0]);
  return record;
}

at::Tensor MetricAccumulator::LossSums(const v1::Objective& objective, const Tape& tape) const {
  at::Tensor losses = tape.At(objective.losses());
  if (training_ ? objective.has_sample_weight() : objective.has_eval_sample_weight()) {
    const at::Tensor weights =
        tape.At(training_ ? objective.sample_weight() : objective.eval_sample_weight());
    // A loss with a weight of zero may be infinite, and the product would be NaN.
    losses = (losses * weights).masked_fill_(weights == 0, 0);
  }
  at::Tensor sums = SumAndCount(losses);
  if (training_ ? objective.has_counted() : objective.has_eval_counted()) {
    sums[1] = tape.At(training_ ? objective.counted() : objective.eval_counted()).sum(at::kDouble);
  }
  return sums;
}

}  // namespace gradmesh::rank
