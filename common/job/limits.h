#ifndef GRADMESH_COMMON_JOB_LIMITS_H_
#define GRADMESH_COMMON_JOB_LIMITS_H_

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Refuses a job that is so large that even checking it would hold up a coordinator.
absl::Status CheckLimits(const v1::JobSpec& spec);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_LIMITS_H_
