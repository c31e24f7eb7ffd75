#ifndef GRADMESH_WORKER_RANK_PARAMETERS_EMBEDDING_TABLE_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_EMBEDDING_TABLE_H_

#include <memory>
#include <vector>

#include "worker/kernels/cpu/deferred_steps.h"
#include "worker/rank/parameters/box_packer.h"
#include "worker/rank/parameters/lookup_index.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// An embedding table: a variable that is only read by row ids, and may be sharded by rows or
// columns. It lives outside autograd. Only a batch's distinct ids and their rows move between
// ranks, and the gradient stays sparse.
//
// All ranks must make the same calls together. A rank with no rows passes an index with no ids.
class EmbeddingTable final : public Shard {
 public:
  // The result of one Read, with the routing that its gradient takes back.
  struct Lookup {
    std::shared_ptr<const LookupIndex> index;
    at::Tensor result;
    // `fetched` says which part of our distinct rows each rank of the shard group holds. It is
    // unset if the table is not sharded.
    std::optional<BoxPacker> fetched;
    // `served_rows` lists the rows of our shard that were read, and `served` gives each rank's
    // range in that list.
    std::vector<int64_t> served_rows;
    std::vector<Range> served;
  };

  using Shard::Shard;

  // Lets rows lag behind the optimizer's steps. From then on only Read is sure to see them up to
  // date.
  kernels::DeferredSteps& DeferSteps() { return deferred_.emplace(box().shape[0]); }

  absl::StatusOr<Lookup> Read(std::shared_ptr<const LookupIndex> index);

  // Sends the gradient of a lookup's result to the ranks that own the rows. The row `frozen_row`
  // (PyTorch's padding_idx, or -1) gets no gradient.
  absl::Status AddGradient(Lookup lookup, const at::Tensor& gradient, int64_t frozen_row);

  // Sums the rows' gradients over repeated ids, lookups, the shard group and then the replicas,
  // each in a fixed order.
  absl::StatusOr<Gradient> TakeGradient() override;

 private:
  // The gradients of some rows of our shard.
  struct SparseGradient {
    std::vector<int64_t> rows;
    at::Tensor values;
  };

  void CatchUp(std::span<const int64_t> rows);
  absl::Status Route(Lookup& lookup) const;
  absl::StatusOr<SparseGradient> GatherFromReplicas(const SparseGradient& part) const;
  SparseGradient SumRepeatedRows(SparseGradient part) const;

  std::vector<SparseGradient> gradients_;
  std::optional<kernels::DeferredSteps> deferred_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_EMBEDDING_TABLE_H_
