#include "worker/rank/training/optimizer.h"

#include <cmath>

#include "common/base/status.h"
#include "common/optimizer/slots.h"

namespace gradmesh::rank {
namespace {

using kernels::Coverage;
using kernels::Rule;

kernels::UpdateStep SettingsAt(const v1::OptimizerSpec& spec, int64_t step) {
  kernels::UpdateStep settings;
  switch (spec.kind_case()) {
    case v1::OptimizerSpec::KIND_NOT_SET:
    case v1::OptimizerSpec::kSgd:
      settings.rule = Rule::kSgd;
      settings.learning_rate = spec.sgd().learning_rate();
      settings.momentum = spec.sgd().momentum();
      settings.nesterov = spec.sgd().nesterov();
      break;
    case v1::OptimizerSpec::kAdagrad:
      settings.rule = Rule::kAdagrad;
      settings.learning_rate = spec.adagrad().learning_rate();
      settings.epsilon = spec.adagrad().epsilon();
      break;
    case v1::OptimizerSpec::kRmsprop:
      settings.rule = Rule::kRmsprop;
      settings.learning_rate = spec.rmsprop().learning_rate();
      settings.momentum = spec.rmsprop().momentum();
      settings.square_rate = 1 - spec.rmsprop().rho();
      settings.epsilon = spec.rmsprop().epsilon();
      break;
    case v1::OptimizerSpec::kAdam: {
      const v1::Adam& adam = spec.adam();
      settings.rule = Rule::kAdam;
      settings.learning_rate = adam.learning_rate() * std::sqrt(1 - std::pow(adam.beta_2(), step)) /
                               (1 - std::pow(adam.beta_1(), step));
      settings.mean_rate = 1 - adam.beta_1();
      settings.square_rate = 1 - adam.beta_2();
      settings.epsilon = adam.epsilon();
      break;
    }
  }
  return settings;
}

bool IsPenalized(const v1::Variable& variable) { return variable.l1() != 0 || variable.l2() != 0; }

}  // namespace

Optimizer::Optimizer(const v1::OptimizerSpec& spec, const Site& site, const Shards& shards)
    : spec_(spec), device_(site.device()) {
  for (const auto& shard : shards) {
    if (!shard->variable().trainable()) continue;
    Entry& entry = entries_.emplace_back(shard.get());
    for (const float initial : InitialSlots(spec)) {
      entry.slots.push_back(device_.State(shard->box().shape));
      if (initial != 0) entry.slots.back().fill_(initial);
    }
  }
}

absl::StatusOr<at::Tensor> Optimizer::Step(int64_t step) {
  at::Tensor penalty = device_.Zeros({}, at::kDouble);
  std::vector<Gradient> gradients;
  std::vector<kernels::UpdateTarget> targets;
  for (const Entry& entry : entries_) {
    GM_ASSIGN_OR_RETURN(gradients.emplace_back(), entry.shard->TakeGradient());
    targets.push_back(TargetOf(entry, gradients.back()));
    if (entry.shard->is_first_copy()) targets.back().penalty = DataOf<double>(penalty);
  }
  device_.kernels().Update(device_.stream(), SettingsAt(spec_, step), targets);
  return penalty;
}

at::Tensor Optimizer::Penalty() const {
  at::Tensor penalty = device_.Zeros({}, at::kDouble);
  for (const Entry& entry : entries_) {
    const Shard& shard = *entry.shard;
    if (!IsPenalized(shard.variable()) || !shard.is_first_copy()) continue;
    device_.kernels().AddPenalty(device_.stream(), DataOf<float>(shard.values()),
                                 shard.box().elements(), shard.variable().l1(),
                                 shard.variable().l2(), DataOf<double>(penalty));
  }
  return penalty;
}

kernels::UpdateTarget Optimizer::TargetOf(const Entry& entry, const Gradient& gradient) const {
  const Shard& shard = *entry.shard;
  kernels::UpdateTarget target = {.weights = DataOf<float>(shard.values()),
                                  .rows = shard.box().elements(),
                                  .gradient = DataOf<float>(gradient.values),
                                  .l1 = static_cast<float>(shard.variable().l1()),
                                  .l2 = static_cast<float>(shard.variable().l2())};
  for (size_t i = 0; i < entry.slots.size(); ++i) target.slots[i] = DataOf<float>(entry.slots[i]);
  if (!gradient.rows.defined()) return target;

  const bool others_rest = spec_.sparse_updates() == "lazy" ||
                           (RestsWithoutGradient(spec_) && !IsPenalized(shard.variable()));
  target.coverage = others_rest ? Coverage::kListedRows : Coverage::kZeroForRest;
  target.rows = shard.box().shape[0];
  target.width = shard.box().shape[1];
  target.listed_rows = DataOf<int64_t>(gradient.rows);
  target.listed_count = gradient.rows.numel();
  return target;
}

}  // namespace gradmesh::rank
