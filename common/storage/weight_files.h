#ifndef GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_
#define GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/storage/safetensors.h"

namespace gradmesh {

// The files that an entry of `model.weights` stands for.
struct WeightFiles {
  std::string index;  // Empty unless they are sharded.
  std::set<std::string> parts;
};
absl::StatusOr<WeightFiles> FindWeightFiles(FileSystem& files, const std::string& path);

// The folder of such an entry if it is a model that gradmesh has trained, and else empty.
std::string TrainedFolderOf(FileSystem& files, const std::string& path);

// Where a saved tensor lies.
struct SavedTensor {
  std::string path;
  safetensors::Entry entry;
};

// The tensors of safetensors files, of the files that `*.index.json` files name, and of folders
// that hold a model in either way. Of two with one name, the first counts. It reads only headers.
absl::StatusOr<std::map<std::string, SavedTensor>> ListSavedTensors(
    FileSystem& files, const std::vector<std::string>& paths);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_
