#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"
#include "gradmesh/v1/task.pb.h"

// This is the entry to the compiler's frontend, which turns a job into a Program.
namespace gradmesh {

struct BuiltProgram {
  v1::Program program;
  std::vector<std::string> warnings;
  std::vector<v1::LayerSummary> layers;
};

// Builds the Program of a job from its layers, or from the exported Program that it names, and adds
// its losses. A job with `apply` gets its trained Program, adapted by ProgramToApply.
//
// Checks shapes, ids and labels against the summary of the prepared data, and the variables against
// the weights. A mistake in the job gives INVALID_ARGUMENT. The function reads no files.
absl::StatusOr<BuiltProgram> BuildProgram(const v1::JobSpec& spec, const v1::Prepared& prepared);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_BUILD_H_
