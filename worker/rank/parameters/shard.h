#ifndef GRADMESH_WORKER_RANK_PARAMETERS_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_SHARD_H_

#include <memory>
#include <vector>

#include "common/compiler/mesh/layout.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

// The gradient of a shard, summed over all ranks.
struct Gradient {
  at::Tensor values;
  // If `rows` is defined, the gradient is sparse: `values` has only these rows of the shard, which
  // ascend.
  at::Tensor rows;
};

// The part of one variable that a rank holds. Each kind of parallelism has a subclass, and sums a
// step's gradients over the ranks in its own place:
//
//   Data parallel (DDP)  DenseShard      GradientBucket all-reduces in the backward pass.
//   ZeRO-1               Zero1Shard      GradientBucket reduce-scatters in the backward pass.
//   FSDP                 FsdpShard       AddGradient reduce-scatters after each block.
//   Tensor parallel      DenseShard      TakeGradient all-reduces over the shard's replicas.
//   Embedding table      EmbeddingTable  AddGradient sends rows to the ranks that own them.
//
// Where an FSDP shard or an embedding table's shard has replicas, TakeGradient sums over those too.
// The constructor's arguments must outlive the shard.
class Shard {
 public:
  Shard(const v1::Variable& variable, const v1::VariablePlan& layout, const RankContext& context);
  virtual ~Shard() = default;

  const v1::Variable& variable() const { return variable_; }
  const v1::VariablePlan& layout() const { return layout_; }
  const Box& box() const { return box_; }
  const at::Tensor& values() const { return values_; }

  // Returns true on just one of the ranks that hold this same shard, which is the one that saves
  // it.
  bool is_first_replica() const { return context_.group(ReplicaAxes(layout_)).rank() == 0; }

  // Runs the variable's initializer. An element's value depends on its global position, and not on
  // the mesh.
  void Initialize(int64_t seed);

  // Returns the step's gradient, summed over all ranks, and clears it. All ranks must call this
  // together.
  virtual absl::StatusOr<Gradient> TakeGradient() = 0;

  // Returns the range of the flattened shard that this rank updates and has optimizer state for.
  // That is all of it, except under ZeRO-1. TrainedPartOf cuts that range from a tensor in the
  // shard's shape.
  virtual Range trained_elements() const { return {0, box_.elements()}; }
  at::Tensor TrainedPartOf(const at::Tensor& tensor) const {
    const Range part = trained_elements();
    return part.size() == box_.elements() ? tensor
                                          : tensor.flatten().narrow(0, part.begin, part.size());
  }
  // Returns whether this rank adds its trained elements to global sums, such as norms and
  // penalties, in which each element must count once.
  virtual bool counts_in_sums() const { return is_first_replica(); }
  // Gives all ranks the updated weights under ZeRO-1. All ranks must call this together after each
  // update.
  virtual absl::Status AllGatherUpdate() { return absl::OkStatus(); }

 protected:
  const RankContext& context() const { return context_; }
  // The shard group is the process group that holds one whole copy of the variable, this rank
  // included. `shard_boxes` has each member's box.
  comm::Communicator& shard_group() const { return context_.group(SplitAxes(layout_)); }
  const std::vector<Box>& shard_boxes() const { return shard_boxes_; }

 private:
  const v1::Variable& variable_;
  const v1::VariablePlan& layout_;
  const RankContext& context_;
  const Box box_;
  std::vector<Box> shard_boxes_;
  const at::Tensor values_;
};

// A model's shards, in the order of Program.variables.
using Shards = std::vector<std::unique_ptr<Shard>>;

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_SHARD_H_
