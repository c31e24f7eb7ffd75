#ifndef GRADMESH_COMMON_JOB_DIFFERENCE_H_
#define GRADMESH_COMMON_JOB_DIFFERENCE_H_

#include <functional>
#include <string>

#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Such as "modified: seed: 1 -> 2"; empty if the jobs differ only in fields that `is_ignored`
// picks.
std::string FirstDifference(
    const v1::JobSpec& before, const v1::JobSpec& now,
    std::function<bool(const google::protobuf::FieldDescriptor&)> is_ignored = nullptr);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_DIFFERENCE_H_
