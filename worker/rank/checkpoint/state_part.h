#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_STATE_PART_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_STATE_PART_H_

#include <string>
#include <vector>

#include "common/checkpoint/files.h"
#include "common/checkpoint/reader.h"
#include "worker/rank/parameters/shard.h"

// The tensors of a rank that decide the future, as boxes of global ones.
namespace gradmesh::rank {

struct StatePart {
  checkpoint::Piece piece;
  // One dimension, over the memory that training uses.
  at::Tensor values;
  // Of the ranks that hold this same part, just one saves it.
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
