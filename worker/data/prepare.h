// The entry point of data preparation. Files are parsed into cells (formats/), encoded as features
// (features/), and stored as columns that ranks read (column.h).

#ifndef GRADMESH_WORKER_DATA_PREPARE_H_
#define GRADMESH_WORKER_DATA_PREPARE_H_

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/request.h"

namespace gradmesh::data {

// Prepares a job's data in an entry of the cache, whose key is a hash of all that the result
// depends on. If that entry already exists and is undamaged, it is reused. Faults in the data give
// INVALID_ARGUMENT.
absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, const Request& request,
                                        const v1::Task::Prepare& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARE_H_
