#ifndef GRADMESH_COMMON_JOB_DATA_FOLDERS_H_
#define GRADMESH_COMMON_JOB_DATA_FOLDERS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"

namespace gradmesh {

struct DataFile {
  std::string path;
  // The size is 0 for an image or a sound in a folder. There may be millions of those, so they are
  // not opened, and one that cannot be is a bad row.
  int64_t bytes = 0;
};

// Returns the files that a path in `data.train` or `data.eval` stands for: the file itself, or
// those in the folder and its subfolders, sorted by path. Names that begin with "." or "_" are left
// out of a folder, since tools such as Spark give them to files that hold no rows. With
// `reads_media`, images and sounds that begin with "_" stay, as cameras write "_DSC0001.JPG". Any
// error but an outage is INVALID_ARGUMENT.
absl::StatusOr<std::vector<DataFile>> DataFilesAt(FileSystem& files, const std::string& path,
                                                  bool reads_media);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_DATA_FOLDERS_H_
