#ifndef GRADMESH_WORKER_RANK_OPS_BATCH_EXCHANGE_H_
#define GRADMESH_WORKER_RANK_OPS_BATCH_EXCHANGE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradmesh/v1/program.pb.h"
#include "worker/rank/feed/batch.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

// Carries out one exchange (common/compiler/passes/global_batch.h) for one batch. It turns the
// terms of all micro-batches of all ranks into one total, and the total's gradient into theirs. A
// dummy batch adds nothing in either direction, not even a NaN.
//
// All ranks must call Finish and SumGradients together. Failures are thrown.
class BatchExchange {
 public:
  // `batches` holds all of this rank's micro-batches. They and the context must outlive the object.
  BatchExchange(const RankContext& context, const v1::Graph& graph, const v1::Node& node,
                std::span<const Batch> batches);

  // Takes the term of the next micro-batch.
  void Add(const at::Tensor& term);
  // Returns the total, which autograd does not know. The result is undefined if there were no
  // terms, as on the side of a branch that was not taken.
  at::Tensor Finish();

  // An extreme has no gradient.
  bool is_linear() const { return kind_ == Kind::kGather || kind_ == Kind::kSum; }
  // Takes this rank's partial gradient of the total.
  void SumGradients(const at::Tensor& gradient);
  // Returns the gradient of one micro-batch's term, after SumGradients.
  at::Tensor GradientOf(size_t micro_batch) const;

 private:
  enum class Kind { kGather, kSum, kMax, kMin };

  // These two convert between a tensor with the rows in `dimension_`, and one whose first
  // dimension has exactly one entry for each row.
  at::Tensor ToRows(const at::Tensor& x, int64_t rows) const;
  at::Tensor FromRows(const at::Tensor& x) const;

  void CheckSameSizes() const;
  void LocateRows();
  at::Tensor Gather();
  at::Tensor Reordered(const at::Tensor& rows, const std::vector<int64_t>& order) const;
  void AllReduce(const at::Tensor& x, comm::Reduction reduction) const;

  const RankContext* context_;
  std::span<const Batch> batches_;
  Kind kind_ = Kind::kGather;
  int dimension_;
  // All terms have this type, and each has its own shape.
  at::ScalarType type_ = at::kFloat;
  std::vector<std::vector<int64_t>> shapes_;
  // A gather keeps the rows of each micro-batch, and a reduction keeps one running total.
  std::vector<at::Tensor> terms_;
  // Rows travel in the order of the ranks. `shares_` has each rank's range in that order, and
  // `places_` has each row's place in it, by the row's position in the global batch.
  std::vector<Range> shares_;
  std::vector<int64_t> places_;
  at::Tensor gradient_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_BATCH_EXCHANGE_H_
