// Converts data files into prepared columns. prepare.h adds the cache around this.

#ifndef GRADMESH_WORKER_DATA_CONVERT_H_
#define GRADMESH_WORKER_DATA_CONVERT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "worker/data/inputs.h"
#include "worker/data/request.h"

namespace gradmesh::data {

// Returns how the request's files are written, and which columns its features read.
ReadOptions ReadOptionsOf(const Request& request);

// Reads every row once, and writes the columns and vocabularies of all features into `directory`.
absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const Request& request,
                                        const std::vector<InputFile>& inputs,
                                        const std::string& directory);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CONVERT_H_
