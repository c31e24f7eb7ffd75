#include "worker/rank/train/optimizer.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/trace.h"
#include "common/compiler/optimizer/settings.h"
#include "worker/rank/parameters/embedding_table.h"
#include "worker/rank/parameters/regularization.h"
#include "worker/rank/train/update_settings.h"

namespace gradmesh::rank {
namespace {

using kernels::Coverage;

std::vector<int64_t> WordsOf(const Runs& runs) {
  const auto words = std::bit_cast<std::array<int64_t, sizeof(Runs) / sizeof(int64_t)>>(runs);
  return {words.begin(), words.end()};
}

}  // namespace

Optimizer::Optimizer(const v1::JobSpec& spec, const RankContext& context, const Shards& shards)
    : spec_(spec.optimizer()), context_(context), device_(context.device()), shards_(shards) {
  const at::ScalarType state_type = HasBFloat16State(spec_) ? at::kBFloat16 : at::kFloat;
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    if (!variable.trainable()) continue;
    const v1::OptimizerSpec own = OptimizerOf(spec_, variable);
    const size_t group =
        std::ranges::find(groups_, own.match(), &v1::OptimizerSpec::match) - groups_.begin();
    if (group == groups_.size()) groups_.push_back(own);
    Entry entry = {.shard = shard.get(),
                   .group = group,
                   .weight_decay = WeightDecay(own, variable),
                   .rounding_key = DeriveKey(DeriveKey(spec.seed(), "rounding"), variable.name())};
    if (HasBFloat16State(spec_)) {
      entry.runs = device_.Upload(WordsOf(Runs(variable.shape(), shard->box())));
    }
    for (const float initial : InitialOptimizerState(own)) {
      entry.state.push_back(
          device_.PersistentZeros(shard->TrainedPartOf(shard->values()).sizes(), state_type));
      if (initial != 0) entry.state.back().fill_(initial);
    }
    if (auto* table = dynamic_cast<EmbeddingTable*>(shard.get());
        table != nullptr && MayDefer(entry)) {
      entry.deferred = &table->DeferSteps();
      has_late_penalties_ |= IsPenalized(variable);
    }
    entries_.push_back(std::move(entry));
  }
}

absl::StatusOr<std::vector<Gradient>> Optimizer::TakeGradients() {
  std::vector<Gradient> gradients;
  for (const Entry& entry : entries_) {
    GM_ASSIGN_OR_RETURN(gradients.emplace_back(), entry.shard->TakeGradient());
  }
  return gradients;
}

absl::StatusOr<at::Tensor> Optimizer::Apply(const std::vector<Gradient>& gradients,
                                            int64_t update) {
  std::vector<kernels::UpdateStep> settings;
  std::vector<double> rates;
  for (const v1::OptimizerSpec& group : groups_) {
    rates.push_back(LearningRateAt(group, update));
    settings.push_back(SettingsAt(group, update, rates.back()));
  }
  at::Tensor penalty = device_.Zeros({}, at::kDouble);
  Targets targets;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    targets.push_back(TargetOf(entry, gradients[i], rates[entry.group], update));
    if (entry.shard->counts_in_sums()) targets.back().penalty = DataOf<double>(penalty);
  }
  GM_ASSIGN_OR_RETURN(const at::Tensor gradient_norms, MeasureGradients(targets));
  GM_ASSIGN_OR_RETURN(const at::Tensor step_norms, MeasureSteps(settings, targets));
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (entry.deferred == nullptr) continue;
    const Trace::Span span("table", "take deferred steps", entry.shard->variable().name());
    targets[i] = entry.deferred->Defer(settings[entry.group], targets[i]);
  }
  CollectLatePenalties();
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Trace::Span span("optimizer", "apply the gradients");
    device_.kernels().Update(device_.stream(), settings[group],
                             Select(targets, group, /*once=*/false));
  }
  for (const Entry& entry : entries_) GM_RETURN_IF_ERROR(entry.shard->AllGatherUpdate());
  return penalty;
}

at::Tensor Optimizer::Skip() {
  FlushDeferredSteps();
  at::Tensor penalty = RegularizationPenalty(device_, shards_);
  if (has_late_penalties_) late_penalties_.push_back(0);
  return penalty;
}

void Optimizer::FlushDeferredSteps() {
  for (const Entry& entry : entries_) {
    if (entry.deferred != nullptr) entry.deferred->CatchUpAll();
  }
  CollectLatePenalties();
}

void Optimizer::CollectLatePenalties() {
  const size_t first = late_penalties_.size();
  for (const Entry& entry : entries_) {
    if (entry.deferred == nullptr) continue;
    const std::vector<double> penalties = entry.deferred->TakePenalties();
    if (!has_late_penalties_) continue;
    late_penalties_.resize(first + penalties.size());
    for (size_t i = 0; i < penalties.size() && entry.shard->counts_in_sums(); ++i) {
      late_penalties_[first + i] += penalties[i];
    }
  }
}

at::Tensor Optimizer::SumOfSquares(const std::vector<Gradient>& gradients) const {
  at::Tensor squares = device_.Zeros({}, at::kDouble);
  Targets targets;
  for (size_t i = 0; i < entries_.size(); ++i) {
    kernels::UpdateTarget& target = targets.emplace_back(TargetOf(entries_[i], gradients[i], 0, 0));
    target.gradient_squares = DataOf<double>(squares);
    target.l1 = target.l2 = 0;
    if (target.coverage == Coverage::kZeroForRest) target.coverage = Coverage::kListedRows;
  }
  device_.kernels().MeasureGradients(device_.stream(),
                                     Select(targets, std::nullopt, /*once=*/true));
  return squares;
}

double Optimizer::LearningRate(int64_t update) const { return LearningRateAt(spec_, update); }

bool Optimizer::SkipsUntouchedRows(const Entry& entry) const {
  const v1::OptimizerSpec& own = groups_[entry.group];
  return own.sparse_updates() == "lazy" ||
         (IsNoOpOnZeroGradient(own) && !IsPenalized(entry.shard->variable()) &&
          entry.weight_decay == 0);
}

bool Optimizer::MayDefer(const Entry& entry) const {
  const v1::Variable& variable = entry.shard->variable();
  const bool norm_counts_all_rows =
      groups_[entry.group].has_lamb() ||
      (IsPenalized(variable) && (spec_.has_clipnorm() || spec_.has_global_clipnorm()));
  // The width is that of rank 0's shard, so that all ranks decide alike.
  const int64_t width =
      ShardOf(context_.mesh(), entry.shard->layout(), variable.shape(), 0).shape[1];
  return device_.gpu() == nullptr && !SkipsUntouchedRows(entry) && !norm_counts_all_rows &&
         !HasBFloat16State(spec_) && width >= kernels::DeferredSteps::kLeastWidth;
}

kernels::UpdateTarget Optimizer::TargetOf(const Entry& entry, const Gradient& gradient,
                                          double learning_rate, int64_t update) const {
  const Shard& shard = *entry.shard;
  const v1::OptimizerSpec& own = groups_[entry.group];
  const bool is_coupled = FollowsTorch(own) && !own.has_adamw();
  const at::Tensor part = shard.TrainedPartOf(shard.values());
  kernels::UpdateTarget target = {
      .weights = DataOf<float>(part),
      .rows = part.numel(),
      .gradient = DataOf<float>(gradient.values),
      .l1 = static_cast<float>(shard.variable().l1()),
      .l2 = static_cast<float>(shard.variable().l2()),
      .decay = static_cast<float>(is_coupled ? 0 : entry.weight_decay * learning_rate),
      .coupled_decay = static_cast<float>(is_coupled ? entry.weight_decay : 0),
      .clip_value = static_cast<float>(spec_.clipvalue()),
      .clip_epsilon = FollowsTorch(own) ? 1e-6f : 0};
  if (HasBFloat16State(own)) {
    target.bfloat16_state = {.key = RandomBits(entry.rounding_key, update),
                             .part = static_cast<const Runs*>(entry.runs.const_data_ptr()),
                             .first = shard.trained_elements().begin};
  }
  for (size_t i = 0; i < entry.state.size(); ++i) {
    if (HasBFloat16State(own)) {
      target.bfloat16_state.values[i] = static_cast<uint16_t*>(entry.state[i].data_ptr());
    } else {
      target.state[i] = DataOf<float>(entry.state[i]);
    }
  }
  if (!gradient.rows.defined()) return target;

  target.coverage = SkipsUntouchedRows(entry) ? Coverage::kListedRows : Coverage::kZeroForRest;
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
  GM_RETURN_IF_ERROR(context_.AllReduce(context_.world(), squares));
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
  GM_RETURN_IF_ERROR(context_.AllReduce(context_.world(), squares));
  return squares;
}

}  // namespace gradmesh::rank
