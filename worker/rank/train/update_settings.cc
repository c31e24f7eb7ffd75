#include "worker/rank/train/update_settings.h"

#include <cmath>
#include <utility>

#include "common/compiler/optimizer/settings.h"
#include "common/job/reflection.h"

namespace gradmesh::rank {

kernels::UpdateStep SettingsAt(const v1::OptimizerSpec& optimizer, int64_t step, double rate) {
  using kernels::Rule;
  const auto option = [&](std::string_view name) { return NumberIn(KindOptions(optimizer), name); };
  const auto correction = [&](std::string_view beta) { return 1 - std::pow(option(beta), step); };

  kernels::UpdateStep settings;
  settings.has_bfloat16_state = HasBFloat16State(optimizer);
  settings.learning_rate = rate;
  settings.momentum = option("momentum");
  settings.epsilon = option("epsilon");
  settings.mean_rate = 1 - option("beta_1");
  settings.square_rate = 1 - option("beta_2");
  switch (optimizer.method_case()) {
    case v1::OptimizerSpec::METHOD_NOT_SET:
    case v1::OptimizerSpec::kSgd:
      settings.rule = Rule::kSgd;
      settings.variant = optimizer.sgd().nesterov();
      break;
    case v1::OptimizerSpec::kAdagrad:
      settings.rule = Rule::kAdagrad;
      break;
    case v1::OptimizerSpec::kRmsprop:
    case v1::OptimizerSpec::kAdadelta:
      settings.rule = optimizer.has_rmsprop() ? Rule::kRmsprop : Rule::kAdadelta;
      settings.square_rate = 1 - option("rho");
      settings.variant = optimizer.rmsprop().centered();
      break;
    case v1::OptimizerSpec::kAdam:
    case v1::OptimizerSpec::kAdamw:
      settings.rule = Rule::kAdam;
      settings.learning_rate = rate * std::sqrt(correction("beta_2")) / correction("beta_1");
      settings.variant = optimizer.adam().amsgrad() || optimizer.adamw().amsgrad();
      break;
    case v1::OptimizerSpec::kLamb:
      settings.rule = Rule::kLamb;
      settings.mean_correction = 1 / correction("beta_1");
      settings.square_correction = 1 / correction("beta_2");
      break;
    case v1::OptimizerSpec::kLion:
      settings.rule = Rule::kLion;
      break;
    case v1::OptimizerSpec::kFtrl: {
      const v1::Ftrl& ftrl = optimizer.ftrl();
      settings.rule = Rule::kFtrl;
      settings.ftrl = {static_cast<float>(-ftrl.learning_rate_power()),
                       static_cast<float>(ftrl.l1_regularization_strength()),
                       static_cast<float>(ftrl.l2_regularization_strength()),
                       static_cast<float>(ftrl.l2_shrinkage_regularization_strength()),
                       static_cast<float>(ftrl.beta())};
      break;
    }
  }
  if (!FollowsTorch(optimizer)) return settings;
  if (settings.momentum != 0) settings.outer_rate = std::exchange(settings.learning_rate, 1);
  if (settings.rule == Rule::kAdam) {
    settings.epsilon = option("epsilon") * std::sqrt(correction("beta_2"));
  }
  if (optimizer.has_adagrad() || optimizer.has_rmsprop()) {
    settings.outer_epsilon = std::exchange(settings.epsilon, 0);
  }
  return settings;
}

}  // namespace gradmesh::rank
