#ifndef GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_
#define GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_

#include <optional>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

using Layouts = std::vector<std::optional<v1::VariablePlan>>;

// One way to decide what a job leaves open.
struct Strategy {
  enum Thrift {
    kFast,        // Splits only what is faster so.
    kSplitSlots,  // Also the slots of all but tiny replicas.
    kSplitDense,  // Also those variables themselves, to be gathered on use.
  };

  int ranks = 1;
  int model = 1;  // The size of that axis.
  // Whether to offer it for kernels that the map does not name.
  bool tensor_parallel = false;
  Thrift thrift = kFast;
  int64_t micro_batch_rows = 0;
  bool recomputes = false;
};

// `stated` has the layouts that the job's map gives. Threads are left to the caller.
v1::Plan PlanWith(const Strategy& strategy, const v1::JobSpec& spec, const v1::Program& program,
                  const Layouts& stated);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_STRATEGY_H_
