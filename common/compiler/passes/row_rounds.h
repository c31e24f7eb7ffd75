#ifndef GRADMESH_COMMON_COMPILER_PASSES_ROW_ROUNDS_H_
#define GRADMESH_COMMON_COMPILER_PASSES_ROW_ROUNDS_H_

#include <cstdint>
#include <vector>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Returns, for each value, how many times its batch dimension runs through all rows. That is 1 for
// consecutive rows, and 2 for two views of a batch that were concatenated. The entry is 0 if the
// value has no rows, or if the number is unknown or varies, as in a dimension of T*B.
std::vector<int64_t> FindRowRounds(const v1::Graph& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_ROW_ROUNDS_H_
