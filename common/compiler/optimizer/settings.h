#ifndef GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_
#define GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// The job's optimizer as it applies to one variable: with the changes of its group, and no groups.
v1::OptimizerSpec OptimizerOf(const v1::OptimizerSpec& job, const v1::Variable& variable);

// Returns OptimizerOf for every variable, and compiles each group's expression only once.
std::vector<std::shared_ptr<const v1::OptimizerSpec>> OptimizersOf(const v1::OptimizerSpec& job,
                                                                   const v1::Program& program);

// Counts the regular expressions over the names of variables: groups, and exclusions from decay.
int64_t PatternCount(const v1::OptimizerSpec& job);

// Returns, for each variable, how many tensors of optimizer state it has, such as 2 for Adam.
std::vector<int> OptimizerStateCounts(const v1::OptimizerSpec& job, const v1::Program& program);

// INVALID_ARGUMENT if the `match` of a group, or an item of `exclude_from_weight_decay`, matches no
// variable.
absl::Status CheckGroups(const v1::OptimizerSpec& job, const v1::Program& program);
absl::Status CheckDecayExclusions(const v1::OptimizerSpec& job, const v1::Program& program);

inline bool FollowsTorch(const v1::OptimizerSpec& optimizer) {
  return optimizer.convention() == "torch";
}
inline bool HasBFloat16State(const v1::OptimizerSpec& optimizer) {
  return optimizer.slot_type() == "bfloat16";
}

// The functions below take the result of OptimizerOf.

// The starting value of each slot that the optimizer keeps for every weight.
std::vector<float> InitialOptimizerState(const v1::OptimizerSpec& optimizer);

double WeightDecay(const v1::OptimizerSpec& optimizer, const v1::Variable& variable);

// Whether, without decay, a gradient of zero leaves a weight and its slots as they are. If so, an
// exact update of a table can pass over the rows that a batch does not touch.
bool RestsWithoutGradient(const v1::OptimizerSpec& optimizer);

// In schedule.cc. Steps count from 1.
double LearningRateAt(const v1::OptimizerSpec& optimizer, int64_t step);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_
