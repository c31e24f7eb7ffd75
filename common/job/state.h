// Helpers for the state of a job.

#ifndef GRADMESH_COMMON_JOB_STATE_H_
#define GRADMESH_COMMON_JOB_STATE_H_

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "common/storage/job_files.h"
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

// Returns the name of the file by which the job's weights are loaded.
inline std::string_view WeightsNameOf(const v1::Job& job) {
  const bool has_index = std::ranges::count(job.model_files(), job_files::kWeightsIndex) > 0;
  return has_index ? job_files::kWeightsIndex : job_files::kWeights;
}

// This name in `shared_with` stands for all accounts.
inline constexpr std::string_view kEveryone = "*";

// A job has this warning while the coordinator's database lacks the latest request about it.
inline constexpr std::string_view kNotStoredYet =
    "the request is not stored yet, because the coordinator cannot write to its database. Workers "
    "act on it only once it is stored, and it is lost if the coordinator restarts before then";

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_STATE_H_
