#ifndef GRADMESH_WORKER_DATA_PREPARE_H_
#define GRADMESH_WORKER_DATA_PREPARE_H_

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/request.h"

namespace gradmesh::data {

// Turns a job's files into columns that ranks can map, in a folder of the cache that is named after
// all that they depend on. If that folder is there and whole, it is used as it is.
absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, Request request,
                                        const v1::Task::Prepare& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARE_H_
