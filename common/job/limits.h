// Limits on the size of a job, which docs/jobs.md lists.

#ifndef GRADMESH_COMMON_JOB_LIMITS_H_
#define GRADMESH_COMMON_JOB_LIMITS_H_

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Returns INVALID_ARGUMENT for a job so large that even validating it would stall a coordinator.
absl::Status CheckLimits(const v1::JobSpec& spec);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_LIMITS_H_
