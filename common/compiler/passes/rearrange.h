#ifndef GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_
#define GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_

#include <optional>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Implements the sharding rules RESHAPE, TRANSPOSE, PERMUTE, EXPAND and ALONG_DIM. The node's
// inputs are sharded into `parts` along the dimension `split`, and have the rows of the batch
// first. Rewrites the sizes among the node's arguments to those of one shard, and returns the
// sharded dimension of its results. Returns nothing if the operator would mix shards; the caller
// must then discard `node`.
std::optional<int> RearrangeShards(const v1::Graph& graph, v1::Node& node, int split, int parts);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_REARRANGE_H_
