#ifndef GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_
#define GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// These functions work out what a job's `optimizer` means for each variable: its parameter group,
// optimizer state, weight decay and learning rate. The planner and the ranks both use them, so that
// memory estimates agree with what training allocates.
namespace gradmesh {

// Returns the optimizer of one variable: the job's, overridden by the first group that matches the
// variable. The result has no groups.
v1::OptimizerSpec OptimizerOf(const v1::OptimizerSpec& job, const v1::Variable& variable);

// Returns OptimizerOf for every variable, and compiles each group's expression only once.
std::vector<std::shared_ptr<const v1::OptimizerSpec>> OptimizersOf(const v1::OptimizerSpec& job,
                                                                   const v1::Program& program);

// Counts the regular expressions over the names of variables: groups, and exclusions from decay.
int64_t PatternCount(const v1::OptimizerSpec& job);

// Returns, for each variable, how many tensors of optimizer state it has, such as 2 for Adam.
std::vector<int> OptimizerStateCounts(const v1::OptimizerSpec& job, const v1::Program& program);

// These return INVALID_ARGUMENT if the `match` of a group, or an item of
// `exclude_from_weight_decay`, matches no variable.
absl::Status CheckGroups(const v1::OptimizerSpec& job, const v1::Program& program);
absl::Status CheckDecayExclusions(const v1::OptimizerSpec& job, const v1::Program& program);

inline bool FollowsTorch(const v1::OptimizerSpec& optimizer) {
  return optimizer.convention() == "torch";
}
inline bool HasBFloat16State(const v1::OptimizerSpec& optimizer) {
  return optimizer.slot_type() == "bfloat16";
}

// The functions below take the result of OptimizerOf.

// Returns the initial value of each tensor of optimizer state that a variable has.
std::vector<float> InitialOptimizerState(const v1::OptimizerSpec& optimizer);

// Returns 0 for a variable that `exclude_from_weight_decay` matches.
double WeightDecay(const v1::OptimizerSpec& optimizer, const v1::Variable& variable);

// Returns whether, apart from weight decay, a zero gradient leaves a weight and its optimizer state
// unchanged. If so, an exact update of an embedding table can skip the rows that a batch does not
// touch.
bool IsNoOpOnZeroGradient(const v1::OptimizerSpec& optimizer);

// Returns the learning rate of a step, with warm-up and decay applied. Steps count from 1.
double LearningRateAt(const v1::OptimizerSpec& optimizer, int64_t step);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_OPTIMIZER_SETTINGS_H_
