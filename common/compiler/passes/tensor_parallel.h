#ifndef GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_
#define GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_

#include <optional>
#include <set>

#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

// Implements tensor parallelism in the manner of Megatron-LM: weights stay sharded over the mesh's
// `model` axis, and activations move instead. The batch is split over all ranks, so a
// tensor-parallel region starts by all-gathering the rows of its `model` group, and ends by
// reduce-scattering them. A region has one of these forms:
//  - a column-parallel weight, then a row-parallel weight;
//  - a column-parallel weight, then a cross-entropy of its logits;
//  - query, key and value sharded by heads, attention, then an output weight sharded by heads.
// In between may stand any operators whose ShardingRule lets them work on shards.
namespace gradmesh {

// Says how the weight of one node may be sharded. A dimension of -1 means that it may not be.
struct Projection {
  int column_dimension;
  int row_dimension;
  // This dimension of the activation is sharded inside the region.
  int activation_dimension;
};

// Returns nothing unless the node's ShardingRule is PROJECTION.
std::optional<Projection> AsProjection(const v1::Graph& graph, const v1::Node& node);

// Returns whether a node may give sharded results for sharded inputs, inside a region.
bool MayWorkOnShards(const v1::Node& node);

struct TensorParallelProgram {
  // The graph has the collectives of all regions. Values keep their positions, and each new node
  // has the `origin` of the node that it serves.
  v1::Program program;
  // The Plan calls these variables tensor parallel, but they are used outside any complete region.
  // The program must not be run unless this set is empty.
  std::set<int> unsupported;
};

// Takes the result of ApplyGlobalBatch. No region has a global node, or reads a global value.
TensorParallelProgram ApplyTensorParallelism(v1::Program program, const v1::Plan& plan);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_TENSOR_PARALLEL_H_
