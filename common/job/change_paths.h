#ifndef GRADMESH_COMMON_JOB_CHANGE_PATHS_H_
#define GRADMESH_COMMON_JOB_CHANGE_PATHS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "google/protobuf/message.h"

namespace gradmesh {

// Passes each field that is declared as a path through `change`, at any depth of the message.
void ChangePaths(google::protobuf::Message& message,
                 absl::FunctionRef<std::string(const std::string&)> change);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_CHANGE_PATHS_H_
