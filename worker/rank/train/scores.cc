#include "worker/rank/train/scores.h"

#include <algorithm>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "common/base/status.h"
#include "worker/rank/train/metrics.h"

namespace gradmesh::rank {
namespace {

Comparison Compare(const v1::Objective& objective, const Tape& tape) {
  const int64_t last_axis = tape.At(objective.losses()).dim() - 1;
  const auto rows = [&](int value) { return tape.At(value).flatten(0, last_axis); };
  return {rows(objective.prediction()),
          rows(objective.has_logits() ? objective.logits() : objective.prediction()),
          rows(objective.label()),
          objective.has_mask() ? tape.At(objective.mask()).flatten() : at::Tensor(),
          objective.picks_one_class()};
}

}  // namespace

absl::StatusOr<Divisors> Divisors::Find(Model& model, const RankContext& context,
                                        const std::vector<Batch>& batches, uint64_t random_key) {
  const auto& objectives = model.graph().objectives();
  Divisors divisors(model.graph());
  if (std::ranges::none_of(objectives, &v1::Objective::has_counted)) return divisors;
  divisors.counted_ = context.device().Zeros({objectives.size()}, at::kDouble);
  for (const Batch& batch : batches) {
    GM_ASSIGN_OR_RETURN(const Tape tape, model.Count(batch, random_key));
    for (int i = 0; i < objectives.size() && !batch.is_filler(); ++i) {
      if (objectives[i].has_counted()) {
        divisors.counted_[i].add_(tape.At(objectives[i].counted()).sum(at::kDouble));
      }
    }
  }
  GM_RETURN_IF_ERROR(context.AllReduce(context.world(), divisors.counted_));
  return divisors;
}

Gradients Divisors::LossGradients(const Tape& tape, double scale) const {
  const Batch& batch = tape.pass.batch;
  Gradients gradients;
  for (int i = 0; i < graph_->objectives_size(); ++i) {
    const v1::Objective& objective = graph_->objectives(i);
    const at::Tensor losses = tape.At(objective.losses());
    const bool is_counted = objective.has_counted() && !objective.has_no_divisor();
    const int64_t count = is_counted || objective.has_no_divisor()
                              ? 1
                              : losses.numel() * batch.global_rows / batch.tensor_rows();
    at::Tensor gradient =
        losses.new_full(losses.sizes(), batch.is_filler() ? 0 : scale * objective.weight() / count);
    if (is_counted) gradient.mul_(counted_[i].reciprocal().masked_fill(counted_[i] == 0, 0));
    if (objective.has_sample_weight()) gradient.mul_(tape.At(objective.sample_weight()));
    const auto [entry, is_new] = gradients.try_emplace(objective.losses(), gradient);
    if (!is_new) entry->second.add_(gradient);
  }
  return gradients;
}

absl::Status Scores::Add(const Tape& tape) {
  size_t next = 0;
  const auto add = [&](const at::Tensor& sums) {
    if (tape.pass.batch.is_filler()) sums.zero_();
    if (next == sums_.size()) {
      sums_.push_back(sums);
    } else {
      sums_[next].add_(sums);
    }
    ++next;
  };
  for (const v1::Objective& objective : graph_.objectives()) {
    add(LossSums(objective, tape));
    if (training_ || objective.metrics().empty()) continue;
    const Comparison comparison = Compare(objective, tape);
    for (const v1::Metric& metric : objective.metrics()) {
      if (!NeedsRanking(metric)) {
        add(MetricSums(metric, comparison));
        continue;
      }
      auto& [ranked_metric, ranking] = rankings_[next];
      ranked_metric = &metric;
      if (!tape.pass.batch.is_filler()) GM_RETURN_IF_ERROR(ranking.Add(context_, comparison));
      add(context_.device().Zeros({1}, at::kDouble));
    }
  }
  return absl::OkStatus();
}

absl::Status Scores::Finish(const at::Tensor& penalty, const std::vector<at::Tensor>& extra_sums) {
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

absl::StatusOr<v1::EvalRecord> Scores::Read() const {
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

at::Tensor Scores::LossSums(const v1::Objective& objective, const Tape& tape) const {
  at::Tensor losses = tape.At(objective.losses());
  if (training_ ? objective.has_sample_weight() : objective.has_eval_sample_weight()) {
    const at::Tensor weights =
        tape.At(training_ ? objective.sample_weight() : objective.eval_sample_weight());
    // A loss that does not count may be infinite.
    losses = (losses * weights).masked_fill_(weights == 0, 0);
  }
  at::Tensor sums = SumAndCount(losses);
  if (training_ ? objective.has_counted() : objective.has_eval_counted()) {
    sums[1] = tape.At(training_ ? objective.counted() : objective.eval_counted()).sum(at::kDouble);
  }
  return sums;
}

}  // namespace gradmesh::rank
