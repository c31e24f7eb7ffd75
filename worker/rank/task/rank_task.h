#ifndef GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_
#define GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/comm/communicator.h"
#include "worker/lease/rank_reporter.h"

namespace gradmesh::rank {

// Trains, evaluates, and writes the model into the attempt's folder; or applies a trained model.
// All ranks of `hosts` call it together, and rank 0 reports the records.
absl::StatusOr<v1::RankSummary> RunRankTask(FileSystem& files, const v1::Task& task,
                                            comm::Communicator& hosts, RankReporter& reporter);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TASK_RANK_TASK_H_
