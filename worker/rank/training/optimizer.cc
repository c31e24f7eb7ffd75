#include "worker/rank/training/optimizer.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/optimizer/settings.h"
#include "worker/rank/training/update_settings.h"

namespace gradmesh::rank {
namespace {

using kernels::Coverage;

bool IsPenalized(const v1::Variable& variable) { return variable.l1() != 0 || variable.l2() != 0; }

}  // namespace

Optimizer::Optimizer(const v1::OptimizerSpec& spec, const Site& site, const Shards& shards)
    : spec_(spec), site_(site), device_(site.device()) {
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    if (!variable.trainable()) continue;
    const v1::OptimizerSpec own = OptimizerOf(spec, variable.name());
    const size_t group =
        std::ranges::find(groups_, own.match(), &v1::OptimizerSpec::match) - groups_.begin();
    if (group == groups_.size()) groups_.push_back(own);
    Entry entry = {
        .shard = shard.get(), .group = group, .weight_decay = WeightDecay(own, variable.name())};
    for (const float initial : InitialSlots(own)) {
      entry.slots.push_back(device_.State(shard->TrainedPartOf(shard->values()).sizes()));
      if (initial != 0) entry.slots.back().fill_(initial);
    }
    entries_.push_back(std::move(entry));
  }
}

absl::StatusOr<at::Tensor> Optimizer::Step(int64_t step) {
  std::vector<kernels::UpdateStep> settings;
  std::vector<double> rates;
  for (const v1::OptimizerSpec& group : groups_) {
    settings.push_back(SettingsAt(group, step));
    rates.push_back(LearningRateAt(group, step));
  }
  at::Tensor penalty = device_.Zeros({}, at::kDouble);
  std::vector<Gradient> gradients;
  Targets targets;
  for (const Entry& entry : entries_) {
    GM_ASSIGN_OR_RETURN(gradients.emplace_back(), entry.shard->TakeGradient());
    targets.push_back(TargetOf(entry, gradients.back(), rates[entry.group]));
    if (entry.shard->counts_in_sums()) targets.back().penalty = DataOf<double>(penalty);
  }
  GM_ASSIGN_OR_RETURN(const at::Tensor gradient_norms, MeasureGradients(targets));
  GM_ASSIGN_OR_RETURN(const at::Tensor step_norms, MeasureSteps(settings, targets));
  for (size_t group = 0; group < groups_.size(); ++group) {
    device_.kernels().Update(device_.stream(), settings[group],
                             Select(targets, group, /*once=*/false));
  }
  for (const Entry& entry : entries_) GM_RETURN_IF_ERROR(entry.shard->ShareUpdate());
  return penalty;
}

at::Tensor Optimizer::Penalty() const {
  at::Tensor penalty = device_.Zeros({}, at::kDouble);
  for (const Entry& entry : entries_) {
    const Shard& shard = *entry.shard;
    if (!IsPenalized(shard.variable()) || !shard.counts_in_sums()) continue;
    const at::Tensor part = shard.TrainedPartOf(shard.values());
    device_.kernels().AddPenalty(device_.stream(), DataOf<float>(part), part.numel(),
                                 shard.variable().l1(), shard.variable().l2(),
                                 DataOf<double>(penalty));
  }
  return penalty;
}

kernels::UpdateTarget Optimizer::TargetOf(const Entry& entry, const Gradient& gradient,
                                          double learning_rate) const {
  const Shard& shard = *entry.shard;
  const at::Tensor part = shard.TrainedPartOf(shard.values());
  kernels::UpdateTarget target = {.weights = DataOf<float>(part),
                                  .rows = part.numel(),
                                  .gradient = DataOf<float>(gradient.values),
                                  .l1 = static_cast<float>(shard.variable().l1()),
                                  .l2 = static_cast<float>(shard.variable().l2()),
                                  .decay = static_cast<float>(entry.weight_decay * learning_rate),
                                  .clip_value = static_cast<float>(spec_.clipvalue())};
  for (size_t i = 0; i < entry.slots.size(); ++i) target.slots[i] = DataOf<float>(entry.slots[i]);
  if (!gradient.rows.defined()) return target;

  const v1::OptimizerSpec& own = groups_[entry.group];
  const bool others_rest =
      own.sparse_updates() == "lazy" ||
      (RestsWithoutGradient(own) && !IsPenalized(shard.variable()) && entry.weight_decay == 0);
  target.coverage = others_rest ? Coverage::kListedRows : Coverage::kZeroForRest;
  target.rows = shard.box().shape[0];
  target.width = shard.box().shape[1];
  target.listed_rows = DataOf<int64_t>(gradient.rows);
  target.listed_count = gradient.rows.numel();
  return target;
}

Optimizer::Targets Optimizer::Select(const Targets& targets, std::optional<size_t> group,
                                     bool once) const {
  Targets selected;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].group == group.value_or(entries_[i].group) &&
        (!once || entries_[i].shard->counts_in_sums())) {
      selected.push_back(targets[i]);
    }
  }
  return selected;
}

absl::StatusOr<at::Tensor> Optimizer::MeasureGradients(Targets& targets) const {
  if (!spec_.has_clipnorm() && !spec_.has_global_clipnorm()) return at::Tensor();
  const bool each = spec_.has_clipnorm();
  at::Tensor squares = device_.Zeros({each ? std::ssize(targets) : 1}, at::kDouble);
  for (size_t i = 0; i < targets.size(); ++i) {
    targets[i].clip_norm = each ? spec_.clipnorm() : spec_.global_clipnorm();
    targets[i].gradient_squares = DataOf<double>(squares) + (each ? i : 0);
  }
  device_.kernels().MeasureGradients(device_.stream(),
                                     Select(targets, std::nullopt, /*once=*/true));
  GM_RETURN_IF_ERROR(site_.AllReduce(v1::DATA_AND_MODEL, squares));
  return squares;
}

absl::StatusOr<at::Tensor> Optimizer::MeasureSteps(std::span<const kernels::UpdateStep> settings,
                                                   Targets& targets) const {
  if (std::ranges::none_of(groups_, &v1::OptimizerSpec::has_lamb)) return at::Tensor();
  at::Tensor squares = device_.Zeros({std::ssize(targets), 2}, at::kDouble);
  for (size_t i = 0; i < targets.size(); ++i) {
    targets[i].step_squares = DataOf<double>(squares) + 2 * i;
  }
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (!groups_[group].has_lamb()) continue;
    device_.kernels().MeasureSteps(device_.stream(), settings[group],
                                   Select(targets, group, /*once=*/true));
  }
  GM_RETURN_IF_ERROR(site_.AllReduce(v1::DATA_AND_MODEL, squares));
  return squares;
}

}  // namespace gradmesh::rank
