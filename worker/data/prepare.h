#ifndef GRADMESH_WORKER_DATA_PREPARE_H_
#define GRADMESH_WORKER_DATA_PREPARE_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::data {

// Turns a job's files into columns that ranks can map, in a folder of `cache_directory` that is
// named after their contents and the features. If that folder is there, it is used as it is.
absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, const v1::DataSpec& spec,
                                        const std::string& cache_directory);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARE_H_
