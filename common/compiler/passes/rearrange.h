#ifndef GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_
#define GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_

#include <optional>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Makes a node that reshapes or rearranges work on one of `parts` equal parts of the dimension
// `split` of its inputs, and on any number of rows, which come first. Returns the dimension that is
// split in its results; nothing if the parts would not stay apart, and then `node` is of no use.
std::optional<int> RearrangeParts(const v1::Graph& graph, v1::Node& node, int split, int parts);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_
