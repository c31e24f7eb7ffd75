#ifndef GRADMESH_WORKER_RANK_TRAIN_RANKED_SCORES_H_
#define GRADMESH_WORKER_RANK_TRAIN_RANKED_SCORES_H_

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/rank/rank_context.h"
#include "worker/rank/train/metrics.h"

namespace gradmesh::rank {

// The scores of an evaluation in sorted order, for an AUC that has every score as a threshold.
//
// The order is exact for up to 2^20 distinct scores of each class. Beyond that, memory stays
// bounded: neighbours are merged while they are fewer than 2^-15 of the scores above them.
class RankedScores {
 public:
  // `comparison` stays on the device until enough has come to be worth a wait.
  absl::Status Add(const RankContext& context, const Comparison& comparison);

  // All ranks must call this together. On rank 0 it returns the counts of the negatives and then of
  // the positives at each distinct score of any rank, by rising score. Other ranks get no counts.
  absl::StatusOr<std::vector<double>> Finish(const RankContext& context);

 private:
  struct Tie {
    double score;
    int64_t count;
  };
  // By falling score.
  using Ties = std::vector<Tie>;

  static void Merge(const Ties& more, Ties& ties);
  absl::Status TakePending(const RankContext& context);
  absl::Status MergeOverRanks(comm::Communicator& ranks, Ties& ties);

  // Each tensor has the scores, and below them 0 for a negative, 1 for a positive or -1 if masked.
  std::vector<at::Tensor> pending_;
  int64_t pending_scores_ = 0;
  std::array<Ties, 2> by_label_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_RANKED_SCORES_H_
