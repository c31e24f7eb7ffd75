// Compares two jobs, for messages that say why one cannot continue the other.

#ifndef GRADMESH_COMMON_JOB_DIFFERENCE_H_
#define GRADMESH_COMMON_JOB_DIFFERENCE_H_

#include <functional>
#include <string>

#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Describes the first difference, as in "modified: seed: 1 -> 2". Returns an empty string if the
// jobs differ only in fields that `is_ignored` picks.
std::string FirstDifference(
    const v1::JobSpec& before, const v1::JobSpec& now,
    std::function<bool(const google::protobuf::FieldDescriptor&)> is_ignored = nullptr);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_DIFFERENCE_H_
