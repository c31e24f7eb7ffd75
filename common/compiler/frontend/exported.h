#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

// Connects a Program that was exported from PyTorch to the features of a job.
namespace gradmesh {

// Returns `data` with the dtype float64 for each number feature that states none and feeds a
// float64 or integer input. Float32 would round timestamps, and ids beyond 2^24.
v1::DataSpec WithTypesOfInputs(v1::DataSpec data, const v1::Program& program);

// Verifies a Program from a file, and binds its dynamic dimensions to the sizes in the job's data.
// `graph` must be a builder of `program`. Returns the outputs by name, or INVALID_ARGUMENT if an
// input has no feature that fits it.
absl::StatusOr<std::map<std::string, GraphValue>> BindExported(const v1::DataSpec& data,
                                                               v1::Program& program,
                                                               GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_
