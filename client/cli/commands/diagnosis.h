#ifndef GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_

#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::cli {

struct Finding {
  std::string subject;
  std::string fact;
  // Empty if all is well.
  std::string remedy;
};

// Judges a worker of `cluster` by what it has reported.
std::vector<Finding> Diagnose(const v1::Worker& worker, const v1::ListWorkersResponse& cluster);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_
