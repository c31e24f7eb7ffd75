#include "common/optimizer/settings.h"

#include "common/job/reflection.h"
#include "re2/re2.h"

namespace gradmesh {

v1::OptimizerSpec OptimizerOf(const v1::OptimizerSpec& job, const std::string& variable) {
  v1::OptimizerSpec own = job;
  own.clear_groups();
  for (const v1::OptimizerSpec& group : job.groups()) {
    if (!RE2::FullMatch(variable, group.match())) continue;
    if (!KindName(group).empty()) own.clear_method();
    if (group.has_schedule()) own.clear_schedule();
    own.MergeFrom(group);
    break;
  }
  return own;
}

std::vector<float> InitialSlots(const v1::OptimizerSpec& optimizer) {
  const auto zeros = [](int count) { return std::vector<float>(count); };
  switch (optimizer.method_case()) {
    case v1::OptimizerSpec::kSgd:
      return zeros(optimizer.sgd().momentum() != 0);
    case v1::OptimizerSpec::kAdagrad:
      return {static_cast<float>(optimizer.adagrad().initial_accumulator_value())};
    case v1::OptimizerSpec::kFtrl:
      return {static_cast<float>(optimizer.ftrl().initial_accumulator_value()), 0};
    case v1::OptimizerSpec::kRmsprop:
      return zeros(1 + (optimizer.rmsprop().momentum() != 0) + optimizer.rmsprop().centered());
    case v1::OptimizerSpec::kAdam:
    case v1::OptimizerSpec::kAdamw:
      return zeros(2 + (optimizer.adam().amsgrad() || optimizer.adamw().amsgrad()));
    case v1::OptimizerSpec::kAdadelta:
    case v1::OptimizerSpec::kLamb:
      return zeros(2);
    case v1::OptimizerSpec::kLion:
      return zeros(1);
    case v1::OptimizerSpec::METHOD_NOT_SET:
      break;
  }
  return {};
}

double WeightDecay(const v1::OptimizerSpec& optimizer, const std::string& variable) {
  const google::protobuf::Message& options = KindOptions(optimizer);
  for (const std::string& pattern : options.GetReflection()->GetRepeatedFieldRef<std::string>(
           options, options.GetDescriptor()->FindFieldByName("exclude_from_weight_decay"))) {
    if (RE2::PartialMatch(variable, pattern)) return 0;
  }
  return NumberIn(options, "weight_decay");
}

bool RestsWithoutGradient(const v1::OptimizerSpec& optimizer) {
  return optimizer.has_adagrad() || (optimizer.has_sgd() && optimizer.sgd().momentum() == 0);
}

}  // namespace gradmesh
