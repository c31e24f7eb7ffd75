#ifndef GRADMESH_WORKER_RANK_INFER_APPLY_H_
#define GRADMESH_WORKER_RANK_INFER_APPLY_H_

#include "worker/lease/rank_reporter.h"
#include "worker/rank/train/trainer.h"

namespace gradmesh::rank {

struct Application {
  FileSystem& files;
  const v1::Task& task;
  const RankContext& context;
  Trainer& trainer;
  RankReporter& reporter;
};

// Runs the trainer's model over all rows, as the job's `apply` says. All ranks call it together.
// Rank 0 writes the predictions into the attempt's folder, or reports the evaluation.
absl::Status Apply(const Application& parts);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_APPLY_H_
