#ifndef GRADMESH_WORKER_RANK_PARAMETERS_EMBEDDING_TABLE_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_EMBEDDING_TABLE_H_

#include <memory>
#include <vector>

#include "worker/kernels/cpu/deferred_steps.h"
#include "worker/rank/parameters/pieces.h"
#include "worker/rank/parameters/row_use.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// A variable that is only read by row ids. It lives outside autograd, only the distinct ids of a
// batch and their rows move between ranks, and its gradient stays sparse. All ranks must make the
// same calls together; one that has no rows passes a use with no ids.
class EmbeddingTable final : public Shard {
 public:
  // One read, and the way back for its gradient.
  struct Lookup {
    std::shared_ptr<const RowUse> index;
    at::Tensor result;
    // For each partner, its part of our distinct rows.
    std::optional<BoxPacker> fetched;
    // The rows of our shard that were read, partner by partner.
    std::vector<int64_t> served_rows;
    std::vector<Range> served;
  };

  using Shard::Shard;

  // From now on rows may lag behind, and only Read is sure to see them up to date.
  kernels::DeferredSteps& DeferSteps() { return deferred_.emplace(box().shape[0]); }

  absl::StatusOr<Lookup> Read(std::shared_ptr<const RowUse> index);

  // `gradient` is that of the lookup's result. The row `frozen_row` gets none, if there is one.
  absl::Status AddGradient(Lookup lookup, const at::Tensor& gradient, int64_t frozen_row);

  // Sums over repeated ids, readings, partners and then copies, each in a fixed order.
  absl::StatusOr<Gradient> TakeGradient() override;

 private:
  // Gradients of some rows of our shard.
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
