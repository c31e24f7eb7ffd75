// Enforces the `(rule)` options that the .proto files declare on their fields.

#ifndef GRADMESH_COMMON_JOB_RULES_H_
#define GRADMESH_COMMON_JOB_RULES_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace gradmesh {

// Fills in the default and checks the limits of every field of `message`, recursively. Errors are
// INVALID_ARGUMENT, marked with their field.
absl::Status ApplyRules(google::protobuf::Message& message);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_RULES_H_
