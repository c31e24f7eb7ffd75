#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Makes a number feature that states no dtype float64 if it feeds an input of that type or of whole
// numbers, since float32 would round timestamps, and ids beyond 2^24.
v1::DataSpec WithTypesOfInputs(v1::DataSpec data, const v1::Program& program);

// Verifies a Program from a file, and gives its sizes the values that they have in the job's data.
// `graph` builds on `program`. Returns the outputs by name.
absl::StatusOr<std::map<std::string, Term>> BindExported(const v1::DataSpec& data,
                                                         v1::Program& program, GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_EXPORTED_H_
