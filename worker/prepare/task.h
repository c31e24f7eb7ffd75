// The prepare task, which runs before a job is planned.

#ifndef GRADMESH_WORKER_PREPARE_TASK_H_
#define GRADMESH_WORKER_PREPARE_TASK_H_

#include <functional>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::prepare {

// Reads the job's Program, weights, attachments and data, fills the cache with the prepared
// columns, and returns what the coordinator needs for planning. `view` is the job's file system.
// `report` is called from any thread, one call at a time.
absl::StatusOr<v1::Prepared> Prepare(
    FileSystem& view, const v1::Task& task,
    std::function<void(const v1::ReadProgress&)> report = [](const v1::ReadProgress&) {});

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_TASK_H_
