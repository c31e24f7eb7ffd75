// Finds the file that a cell of an `image` or `audio` feature holds or names.

#ifndef GRADMESH_WORKER_DATA_FORMATS_MEDIA_CELLS_H_
#define GRADMESH_WORKER_DATA_FORMATS_MEDIA_CELLS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Returns the absolute path that the cell names, or an empty string if it holds a file's bytes. A
// relative path starts in the folder of the data file. The cell may also be an object with `bytes`
// and `path`, as in Hugging Face's datasets.
absl::StatusOr<std::string> MediaPathIn(const Cell& cell, const FileFacts& file);

struct MediaFile {
  // The path is empty if the cell holds the bytes.
  std::string path;
  std::string_view bytes;
};

// Returns the cell's file, whose bytes live as long as the block's cells. Any error but an outage
// is INVALID_ARGUMENT.
absl::StatusOr<MediaFile> ReadMediaFile(FileSystem& files, const Cell& cell, RowBlock& block);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_MEDIA_CELLS_H_
