#ifndef GRADMESH_WORKER_RANK_APPLY_APPLY_H_
#define GRADMESH_WORKER_RANK_APPLY_APPLY_H_

#include "worker/lease/overseer.h"
#include "worker/rank/training/trainer.h"

namespace gradmesh::rank {

struct Application {
  FileSystem& files;
  const v1::Task& task;
  const Site& site;
  Trainer& trainer;
  Overseer& overseer;
};

// Runs the trainer's model over all rows, as the job's `apply` says. All ranks call it together.
// Rank 0 writes the predictions into the attempt's folder, or reports the evaluation.
absl::Status Apply(const Application& parts);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_APPLY_APPLY_H_
