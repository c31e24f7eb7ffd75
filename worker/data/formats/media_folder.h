// Reads a folder of image or sound files as rows, with their subfolders as labels.

#ifndef GRADMESH_WORKER_DATA_FORMATS_MEDIA_FOLDER_H_
#define GRADMESH_WORKER_DATA_FORMATS_MEDIA_FOLDER_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/job/media_files.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// The image or sound files that one entry of `data.train` or `data.eval` stands for.
struct MediaFolder {
  // Returns the name of the root's subfolder that has the file, at any depth. If the root has no
  // subfolders, the class is its own name. A file beside subfolders has none.
  std::string ClassOf(std::string_view path) const;

  MediaKind kind = MediaKind::kImage;
  // The root is the deepest folder that holds all of `paths`.
  std::string root;
  bool has_subfolders = false;
  std::vector<std::string> paths;
  // These other files in the folder are no rows.
  std::vector<std::string> left_out;
};

// Returns whether these options ask a folder for the classes of its files.
bool WantsClasses(const ReadOptions& options);

// The rows have the columns `image` or `audio`, with the file's path, and `label` or `labels`. If
// only one of the wanted columns is for files, it may have any name. Row N is the Nth of the paths.
OpenedSource OpenMediaFolder(std::shared_ptr<const MediaFolder> folder, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_MEDIA_FOLDER_H_
