#ifndef GRADMESH_COMMON_JOB_RULES_H_
#define GRADMESH_COMMON_JOB_RULES_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace gradmesh {

// Fills in the default and checks the Rule of every field of `message` and of those within it.
absl::Status ApplyRules(google::protobuf::Message& message);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_RULES_H_
