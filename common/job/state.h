// Helpers for the state of a job.

#ifndef GRADMESH_COMMON_JOB_STATE_H_
#define GRADMESH_COMMON_JOB_STATE_H_

#include <string>

#include "absl/strings/ascii.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh {

inline bool HasEnded(const v1::Job& job) {
  return job.state() == v1::Job::SUCCEEDED || job.state() == v1::Job::FAILED ||
         job.state() == v1::Job::CANCELLED;
}

// Returns the state as users see it: "queued", "running" and so on.
inline std::string StateName(v1::Job::State state) {
  return absl::AsciiStrToLower(v1::Job::State_Name(state));
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_STATE_H_
