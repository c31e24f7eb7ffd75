#ifndef GRADMESH_COMMON_COMPILER_MESH_LAYOUT_H_
#define GRADMESH_COMMON_COMPILER_MESH_LAYOUT_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/base/box.h"
#include "common/compiler/mesh/axes.h"
#include "gradmesh/v1/plan.pb.h"

// Answers which part of a variable, and which rows of a batch, each rank holds under a Plan.
// A variable's layout gives each of its dimensions a set of mesh axes, like JAX's PartitionSpec.
namespace gradmesh {

// Returns a layout that keeps a variable with so many dimensions whole on every rank.
v1::VariablePlan ReplicatedLayout(int dimensions);
void ShardDimension(v1::VariablePlan& layout, int dimension, AxisSet axes);
// Returns the dimension that is sharded over exactly `axes`, or -1 if there is none.
int DimensionShardedOver(const v1::VariablePlan& layout, AxisSet axes);

// Returns all the axes that a variable is sharded over.
AxisSet SplitAxes(const v1::VariablePlan& layout);
// Returns the other axes, along which ranks hold copies of the same shard.
inline AxisSet ReplicaAxes(const v1::VariablePlan& layout) {
  return SplitAxes(layout).Complement();
}

// Returns the part of a variable of this shape that `rank` holds. It may be empty.
Box ShardOf(const v1::Mesh& mesh, const v1::VariablePlan& layout, std::span<const int64_t> shape,
            int rank);

// Returns the number of elements in each rank's shard. This is much faster than calling ShardOf for
// every rank.
std::vector<int64_t> ShardSizes(const v1::Mesh& mesh, const v1::VariablePlan& layout,
                                std::span<const int64_t> shape);

// Returns the rows that `rank` takes of a global batch.
Range BatchShare(const v1::Plan& plan, int64_t batch_rows, int rank);

// Returns the number of equal micro-batches that a batch needs, so that no rank has more rows at
// once than the plan allows.
int64_t MicroBatchCount(const v1::Plan& plan, int64_t batch_rows);

// Returns text such as "[model, unsharded]".
std::string FormatLayout(const v1::VariablePlan& layout);
// Returns text such as "2 ranks (data=2,model=1)" or "2 GPUs (data=2,model=1)".
std::string FormatRanks(const v1::Plan& plan);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_MESH_LAYOUT_H_
