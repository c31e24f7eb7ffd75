#ifndef GRADMESH_COMMON_PROGRAM_EXPORTED_H_
#define GRADMESH_COMMON_PROGRAM_EXPORTED_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/program/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Verifies a Program from a file, and gives its sizes the values that they have in the job's data.
// `graph` builds on `program`. Returns the outputs by name.
absl::StatusOr<std::map<std::string, Term>> BindExported(const v1::DataSpec& data,
                                                         v1::Program& program, GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROGRAM_EXPORTED_H_
