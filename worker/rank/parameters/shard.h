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
  // If defined, `values` has only these rows of the shard, which ascend.
  at::Tensor rows;
};

// What a rank holds of one variable. The subclasses are the ways in which a graph can use it.
class Shard {
 public:
  Shard(const v1::Variable& variable, const v1::VariablePlan& layout, const RankContext& context);
  virtual ~Shard() = default;

  const v1::Variable& variable() const { return variable_; }
  const v1::VariablePlan& layout() const { return layout_; }
  const Box& box() const { return box_; }
  const at::Tensor& values() const { return values_; }

  // Of the ranks that hold this same shard, just one saves it.
  bool is_first_replica() const { return context_.group(ReplicaAxes(layout_)).rank() == 0; }

  // Gives each element the value that it has on any mesh.
  void Initialize(int64_t seed);

  // Ends a step's backward pass; all ranks must call it together. The shard forgets the gradient.
  virtual absl::StatusOr<Gradient> TakeGradient() = 0;

  // The elements of the shard that this rank has gradients and slots for; and those of a tensor in
  // the shape of the shard.
  virtual Range trained_elements() const { return {0, box_.elements()}; }
  at::Tensor TrainedPartOf(const at::Tensor& tensor) const {
    const Range part = trained_elements();
    return part.size() == box_.elements() ? tensor
                                          : tensor.flatten().narrow(0, part.begin, part.size());
  }
  // Whether that part counts in a sum over ranks, so that each element counts once.
  virtual bool counts_in_sums() const { return is_first_replica(); }
  // Follows an update; all ranks must call it together.
  virtual absl::Status AllGatherUpdate() { return absl::OkStatus(); }

 protected:
  const RankContext& context() const { return context_; }
  // The ranks that hold the variable's other shards, and this one; and the box of each.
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

// In the order of Program.variables.
using Shards = std::vector<std::unique_ptr<Shard>>;

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_SHARD_H_
