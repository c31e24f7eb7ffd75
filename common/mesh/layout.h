#ifndef GRADMESH_COMMON_MESH_LAYOUT_H_
#define GRADMESH_COMMON_MESH_LAYOUT_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/mesh/box.h"
#include "gradmesh/v1/plan.pb.h"

// Which rank holds what.
namespace gradmesh {

inline int RankCount(const v1::Mesh& mesh) { return mesh.data() * mesh.model(); }

inline v1::Axes OtherAxes(v1::Axes axes) {
  return static_cast<v1::Axes>(v1::DATA_AND_MODEL ^ axes);
}

// The ranks that differ from one another only along some axes are a group.
int GroupSize(const v1::Mesh& mesh, v1::Axes axes);
int IndexInGroup(const v1::Mesh& mesh, v1::Axes axes, int rank);
// The members of the group of `rank`, in the order of their index.
std::vector<int> GroupOf(const v1::Mesh& mesh, v1::Axes axes, int rank);

// All the axes that a variable is split over. Along the others, ranks hold the same shard.
v1::Axes SplitAxes(const v1::VariablePlan& layout);

Box ShardOf(const v1::Mesh& mesh, const v1::VariablePlan& layout, std::span<const int64_t> shape,
            int rank);

// The rows that `rank` takes of a batch.
Range BatchShare(const v1::Plan& plan, int64_t batch_rows, int rank);

// How many even parts a batch is run in, so that no rank has more rows at once than the plan
// allows.
int64_t MicroBatchCount(const v1::Plan& plan, int64_t batch_rows);

// As in a job file: "unsharded", "data", "model" or "data+model".
std::string_view AxesName(v1::Axes axes);
// "[model, unsharded]"
std::string FormatLayout(const v1::VariablePlan& layout);
// "data=2,model=1"
std::string FormatMesh(const v1::Mesh& mesh);
// "2 ranks (data=2,model=1)", or "2 GPUs (...)"
std::string FormatRanks(const v1::Plan& plan);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_MESH_LAYOUT_H_
