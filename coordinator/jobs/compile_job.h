#ifndef GRADMESH_COORDINATOR_JOBS_COMPILE_JOB_H_
#define GRADMESH_COORDINATOR_JOBS_COMPILE_JOB_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/planner/planner.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

struct CompiledJob {
  std::shared_ptr<const v1::Program> program;
  std::vector<v1::LayerSummary> layers;
  std::vector<std::string> warnings;
  int64_t total_steps = 0;
  // This is set only for `gradmesh check`, which plans for ranks that never start.
  std::optional<CostedPlan> checked;
};

// Does the work of an Effects::Compile: builds the Program of a job whose data has been prepared,
// and plans it once, so that a wrong layout is refused before the job waits for slots. It is a pure
// function but slow, so it runs on a planning thread. Returns CANCELLED after a request to stop.
absl::StatusOr<CompiledJob> CompileJob(const v1::JobRecord& record, const v1::Prepared& prepared,
                                       const std::stop_token& stop);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_COMPILE_JOB_H_
