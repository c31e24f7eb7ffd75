#ifndef GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_
#define GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/comm/communicator.h"
#include "worker/lease/rank_reporter.h"

namespace gradmesh::rank {

// Runs one rank's part of a task: opens the device, joins the mesh, loads the model, and then runs
// training (train/training.h) or inference (infer/inference.h). All ranks of `hosts`, a
// communicator on host memory, must call this together. Only rank 0 reports metrics.
absl::StatusOr<v1::RankSummary> RunRankTask(FileSystem& files, const v1::Task& task,
                                            comm::Communicator& hosts, RankReporter& reporter);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_
