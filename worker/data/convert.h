#ifndef GRADMESH_WORKER_DATA_CONVERT_H_
#define GRADMESH_WORKER_DATA_CONVERT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::data {

struct InputFiles {
  std::vector<std::string> train;
  std::vector<std::string> eval;
};

// Reads every row once, and writes the columns and vocabularies of all features into `directory`.
absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const v1::DataSpec& spec,
                                        const InputFiles& inputs, const std::string& directory);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CONVERT_H_
