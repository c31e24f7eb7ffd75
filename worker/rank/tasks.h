#ifndef GRADMESH_WORKER_RANK_TASKS_H_
#define GRADMESH_WORKER_RANK_TASKS_H_

#include <functional>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/comm/communicator.h"
#include "worker/rank/overseer.h"

// What a rank can be asked to do.
namespace gradmesh::rank {

// Reads all the files that a job names, and says what the coordinator must know of them.
absl::StatusOr<v1::Prepared> Prepare(
    FileSystem& files, const v1::Task& task,
    std::function<void(const v1::Reading&)> report = [](const v1::Reading&) {});

// Trains, evaluates, and writes the model into the attempt's folder; or applies a trained model.
// All ranks of `hosts` call it together, and rank 0 reports the records.
absl::StatusOr<v1::RankSummary> Train(FileSystem& files, const v1::Task& task,
                                      comm::Communicator& hosts, Overseer& overseer);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TASKS_H_
