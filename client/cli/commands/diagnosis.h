#ifndef GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_

#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

// The checks that `gradmesh doctor` makes of each worker.
namespace gradmesh::cli {

// The result of one check, which is one line of the doctor's report.
struct Finding {
  std::string subject;
  std::string fact;
  // The remedy says what the user should do, and is empty if the check has passed.
  std::string remedy;
};

// Checks a worker of `cluster` from the facts that it has reported. This calls nothing remote.
std::vector<Finding> Diagnose(const v1::Worker& worker, const v1::ListWorkersResponse& cluster);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_DIAGNOSIS_H_
