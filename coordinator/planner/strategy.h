#ifndef GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_
#define GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// Holds, for each variable, the layout that the job's `layout.map` gives it, if any.
using Layouts = std::vector<std::optional<v1::VariablePlan>>;

// Holds what all candidate plans of one job share.
struct PlanningInput {
  const v1::JobSpec& spec;
  const v1::Program& program;
  Layouts stated;
  // This is the result of OptimizerStateCounts.
  std::vector<int> state_counts;
  v1::DeviceType device = v1::CPU;
};

// A Strategy is one point in the planner's search space. It decides all that a job leaves open.
struct Strategy {
  // Each level saves more memory than the one before, and may be slower.
  enum Sharding {
    // Dense variables are replicated. Optimizer state is sharded only where that is faster.
    kDdp,
    // The optimizer state of all but tiny variables is sharded.
    kZero1,
    // All but tiny variables are themselves sharded, and all-gathered while they are used.
    kFsdp,
  };

  int ranks = 1;
  // This is the size of the mesh's `model` axis.
  int model = 1;
  // If set, the planner tries tensor parallelism for the weights that the map does not name.
  bool tensor_parallel = false;
  Sharding sharding = kDdp;
  // With 0, a rank runs its whole share of the batch at once.
  int64_t micro_batch_rows = 0;
  bool checkpoints_activations = false;
};

// Returns the Plan that follows from a strategy. The caller sets its threads and its device. Two
// positive values of `micro_batch_rows` give plans that differ in that field only.
v1::Plan PlanWith(const Strategy& strategy, const PlanningInput& input);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_
