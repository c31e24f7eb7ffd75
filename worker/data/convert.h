// Converts data files into prepared columns. prepare.h adds the cache around this.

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
  // The index of the entry in `data.train` or `data.eval` that names this file.
  int pattern;
  int64_t bytes;
};

// Expands a job's paths, folders and glob patterns into files, with the training files first.
absl::StatusOr<std::vector<InputFile>> ListInputs(FileSystem& files, const v1::DataSpec& spec);

// Returns the decimal marks that the first rows of the files use, one character each, such as ",.".
// The result is meant for ReadOptions::usual_marks.
// With only one file, there is nothing to compare and the result is empty.
std::string ShownMarks(FileSystem& files, const std::vector<InputFile>& inputs,
                       const ReadOptions& options);

// Reads every row once, and writes the columns and vocabularies of all features into `directory`.
absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const Request& request,
                                        const std::vector<InputFile>& inputs,
                                        const std::string& directory);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CONVERT_H_
