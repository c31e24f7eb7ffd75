#ifndef GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_
#define GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_

#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Costs the blocks that ranks would run, from shapes alone. It takes the longest rows, and ids that
// never repeat.
v1::Estimate EstimateCost(const v1::JobSpec& spec, const v1::DataSummary& data,
                          const v1::Program& program, const v1::Plan& plan);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_COST_ESTIMATE_H_
