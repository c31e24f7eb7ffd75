#ifndef GRADMESH_WORKER_RANK_TRAINING_SCORES_H_
#define GRADMESH_WORKER_RANK_TRAINING_SCORES_H_

#include <vector>

#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/training/model.h"

namespace gradmesh::rank {

// The gradient of the whole batch's objective with respect to this rank's losses.
Gradients LossGradients(const v1::Graph& graph, const Batch& batch, const Tape& tape);

// Collects losses and metrics as sums and counts, which add up over batches and ranks to those of
// the whole. They stay on the device until Finish.
class Scores {
 public:
  Scores(const v1::Graph& graph, const Site& site, bool with_metrics)
      : graph_(graph), site_(site), with_metrics_(with_metrics) {}

  void Add(const Tape& tape);

  // All ranks must call this together, each with its part of the penalties, after at least one Add.
  // The first entry is "loss".
  absl::StatusOr<v1::EvalRecord> Finish(const at::Tensor& penalty) const;

 private:
  const v1::Graph& graph_;
  const Site& site_;
  const bool with_metrics_;
  // For each objective, its loss and then its metrics: a float64 vector for each.
  std::vector<at::Tensor> sums_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAINING_SCORES_H_
