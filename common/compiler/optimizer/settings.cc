#include "common/compiler/optimizer/settings.h"

#include <ranges>
#include <string>

#include "common/base/status.h"
#include "common/compiler/ir/variable_patterns.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

constexpr std::string_view kExclusions = "exclude_from_weight_decay";

std::vector<std::string> ExclusionsOf(const v1::OptimizerSpec& optimizer) {
  if (KindName(optimizer).empty()) return {};
  const google::protobuf::Message& options = KindOptions(optimizer);
  const auto patterns = options.GetReflection()->GetRepeatedFieldRef<std::string>(
      options, options.GetDescriptor()->FindFieldByName(kExclusions));
  return {patterns.begin(), patterns.end()};
}

absl::Status CheckExclusionsAt(const std::string& path, const v1::OptimizerSpec& optimizer,
                               const v1::Program& program) {
  const std::vector<std::string> patterns = ExclusionsOf(optimizer);
  for (int i = 0; i < std::ssize(patterns); ++i) {
    GM_RETURN_IF_ERROR(
        AtField(ItemPath(ChildPath(ChildPath(path, KindName(optimizer)), kExclusions), i),
                VariablePattern(patterns[i], VariablePattern::kAnyPart).CheckMatchesAny(program)));
  }
  return absl::OkStatus();
}

v1::OptimizerSpec WithoutGroups(v1::OptimizerSpec job) {
  job.clear_groups();
  return job;
}

v1::OptimizerSpec WithGroup(v1::OptimizerSpec own, const v1::OptimizerSpec& group) {
  if (!KindName(group).empty()) own.clear_method();
  if (group.has_schedule()) own.clear_schedule();
  own.MergeFrom(group);
  return own;
}

}  // namespace

v1::OptimizerSpec OptimizerOf(const v1::OptimizerSpec& job, const v1::Variable& variable) {
  for (const v1::OptimizerSpec& group : job.groups()) {
    if (VariablePattern(group.match(), VariablePattern::kWholeName).Matches(variable)) {
      return WithGroup(WithoutGroups(job), group);
    }
  }
  return WithoutGroups(job);
}

std::vector<std::shared_ptr<const v1::OptimizerSpec>> OptimizersOf(const v1::OptimizerSpec& job,
                                                                   const v1::Program& program) {
  const auto ungrouped = std::make_shared<const v1::OptimizerSpec>(WithoutGroups(job));
  std::vector optimizers(program.variables_size(), ungrouped);
  for (const v1::OptimizerSpec& group : job.groups()) {
    const VariablePattern pattern(group.match(), VariablePattern::kWholeName);
    const auto own = std::make_shared<const v1::OptimizerSpec>(WithGroup(*ungrouped, group));
    for (int v = 0; v < program.variables_size(); ++v) {
      if (optimizers[v] == ungrouped && pattern.Matches(program.variables(v))) optimizers[v] = own;
    }
  }
  return optimizers;
}

std::vector<int> OptimizerStateCounts(const v1::OptimizerSpec& job, const v1::Program& program) {
  std::vector<int> counts;
  for (const auto& own : OptimizersOf(job, program)) {
    counts.push_back(static_cast<int>(InitialOptimizerState(*own).size()));
  }
  return counts;
}

int64_t PatternCount(const v1::OptimizerSpec& job) {
  int64_t count = std::ssize(ExclusionsOf(job));
  for (const v1::OptimizerSpec& group : job.groups()) count += 1 + std::ssize(ExclusionsOf(group));
  return count;
}

absl::Status CheckGroups(const v1::OptimizerSpec& job, const v1::Program& program) {
  for (int i = 0; i < job.groups_size(); ++i) {
    const VariablePattern pattern(job.groups(i).match(), VariablePattern::kWholeName);
    GM_RETURN_IF_ERROR(AtField(ChildPath(ItemPath("optimizer.groups", i), "match"),
                               pattern.CheckMatchesAny(program)));
  }
  return absl::OkStatus();
}

absl::Status CheckDecayExclusions(const v1::OptimizerSpec& job, const v1::Program& program) {
  for (int i = 0; i < job.groups_size(); ++i) {
    GM_RETURN_IF_ERROR(CheckExclusionsAt(ItemPath("optimizer.groups", i), job.groups(i), program));
  }
  return CheckExclusionsAt("optimizer", job, program);
}

std::vector<float> InitialOptimizerState(const v1::OptimizerSpec& optimizer) {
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

double WeightDecay(const v1::OptimizerSpec& optimizer, const v1::Variable& variable) {
  for (const std::string& pattern : ExclusionsOf(optimizer)) {
    if (VariablePattern(pattern, VariablePattern::kAnyPart).Matches(variable)) return 0;
  }
  return NumberIn(KindOptions(optimizer), "weight_decay");
}

bool IsNoOpOnZeroGradient(const v1::OptimizerSpec& optimizer) {
  return optimizer.has_adagrad() || (optimizer.has_sgd() && optimizer.sgd().momentum() == 0);
}

}  // namespace gradmesh
