#ifndef GRADMESH_WORKER_DATA_CONVERT_H_
#define GRADMESH_WORKER_DATA_CONVERT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/prepared_files.h"
#include "worker/data/request.h"

namespace gradmesh::data {

struct InputFile {
  std::string path;
  Split split;
  // The position of its path or pattern among those of the split.
  int pattern;
  int64_t bytes;
};

// The files that a job's paths and patterns stand for, those for training first.
absl::StatusOr<std::vector<InputFile>> ListInputs(FileSystem& files, const v1::DataSpec& spec);

// The decimal marks that the first rows of several files show, for ReadOptions::usual_marks.
std::string ShownMarks(FileSystem& files, const std::vector<InputFile>& inputs,
                       const ReadOptions& options);

// Reads every row once, and writes the columns and vocabularies of all features into `directory`.
absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const Request& request,
                                        const std::vector<InputFile>& inputs,
                                        const std::string& directory);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CONVERT_H_
