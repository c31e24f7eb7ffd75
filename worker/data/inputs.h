// Finds and opens the inputs that a job's `data.train` and `data.eval` stand for.

#ifndef GRADMESH_WORKER_DATA_INPUTS_H_
#define GRADMESH_WORKER_DATA_INPUTS_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "worker/data/formats/media_folder.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// A data file, or a folder whose image or sound files are the rows.
struct InputFile {
  std::string path;
  Split split;
  // The index of the entry in `data.train` or `data.eval` that names this file.
  int pattern;
  // The size serves to report progress. That of a folder is a guess.
  int64_t bytes;
  std::shared_ptr<const MediaFolder> folder;
};

// Expands a job's paths, folders and glob patterns into inputs, with those for training first.
absl::StatusOr<std::vector<InputFile>> ListInputs(FileSystem& files, const v1::DataSpec& spec);

OpenedSource OpenInput(FileSystem& files, const InputFile& input, const ReadOptions& options);

// Returns the decimal marks that the first rows of the files use, one character each, such as ",.".
// The result is meant for ReadOptions::usual_marks.
// With only one file, there is nothing to compare and the result is empty.
std::string ShownMarks(FileSystem& files, const std::vector<InputFile>& inputs,
                       const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_INPUTS_H_
