#ifndef GRADMESH_WORKER_RANK_EVAL_RANKED_SCORES_H_
#define GRADMESH_WORKER_RANK_EVAL_RANKED_SCORES_H_

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/rank/eval/metrics.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

// The scores of an evaluation in sorted order, for an AUC that has every score as a threshold.
//
// The order is exact for up to 2^20 distinct scores of each class. Beyond that, memory stays
// bounded: neighbours are merged while they are fewer than 2^-15 of the scores above them.
class RankedScores {
 public:
  // Adds a batch's scores. They stay on the device until enough have come to be worth a wait.
  absl::Status Add(const RankContext& context, const MetricInputs& inputs);

  // All ranks must call this together. On rank 0 it returns the counts of the negatives and then of
  // the positives at each distinct score of any rank, by rising score. Other ranks get no counts.
  absl::StatusOr<std::vector<double>> Finish(const RankContext& context);

 private:
  struct ScoreCount {
    double score;
    // With sample weights, the count is their sum.
    double count;
  };
  // The entries are sorted by falling score.
  using ScoreCounts = std::vector<ScoreCount>;

  static void Merge(const ScoreCounts& more, ScoreCounts& entries);
  absl::Status TakePending(const RankContext& context);
  absl::Status MergeOverRanks(comm::Communicator& ranks, ScoreCounts& entries);

  // Each tensor has three rows: the scores, 0 for a negative or 1 for a positive, and the weights.
  std::vector<at::Tensor> pending_;
  int64_t pending_scores_ = 0;
  std::array<ScoreCounts, 2> by_label_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_RANKED_SCORES_H_
