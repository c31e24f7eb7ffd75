#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh {

struct BuiltProgram {
  v1::Program program;
  std::vector<std::string> warnings;
  std::vector<v1::LayerSummary> layers;
};

// Makes the Program that trains a job: its layers, or else the Program that it names, with its
// losses. Checks all shapes, ids and labels against the data, and the variables against the
// weights.
absl::StatusOr<BuiltProgram> BuildProgram(const v1::JobSpec& spec, const v1::Prepared& prepared);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_
