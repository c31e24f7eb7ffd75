#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_STATE_PART_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_STATE_PART_H_

#include <string>
#include <vector>

#include "common/checkpoint/files.h"
#include "common/checkpoint/reader.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// One box of a checkpoint's global tensor, with the memory in which this rank holds it. Checkpoints
// store such boxes instead of ranks' shards, so any mesh can read them.
struct StatePart {
  checkpoint::Piece piece;
  // `values` is a flat view of the memory that training uses, not a copy.
  at::Tensor values;
  // Only one of the ranks that hold the same part saves it.
  bool is_ours_to_save;
  bool must_be_finite;
};

// Appends the parts of the checkpoint's tensor `name`, which has the shape of the shard's variable.
// `values` holds the range `elements` of the flattened shard.
void AppendStateParts(const std::string& name, const Shard& shard, const at::Tensor& values,
                      Range elements, bool is_ours, std::vector<StatePart>& parts);

// Fills `part.values` from a checkpoint, which any mesh may have written.
absl::Status LoadStatePart(checkpoint::Reader& reader, const Device& device, const StatePart& part);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_STATE_PART_H_
