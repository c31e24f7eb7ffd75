#ifndef GRADMESH_WORKER_PREPARE_TASK_H_
#define GRADMESH_WORKER_PREPARE_TASK_H_

#include <functional>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::prepare {

// Reads all the files that a job names, and says what the coordinator must know of them.
absl::StatusOr<v1::Prepared> Prepare(
    FileSystem& files, const v1::Task& task,
    std::function<void(const v1::ReadProgress&)> report = [](const v1::ReadProgress&) {});

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_TASK_H_
