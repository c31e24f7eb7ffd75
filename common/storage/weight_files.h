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

// In the metadata of a model that has vocabularies, the key of its DataSummary's `encoding_digest`.
inline constexpr const char* kEncodingDigestKey = "gradmesh_encoding";

// Where a saved tensor lies.
struct SavedTensor {
  std::string path;
  safetensors::Entry entry;
  // Empty unless its file's metadata has one.
  std::string encoding_digest;
};

using SavedTensors = std::map<std::string, SavedTensor>;

// By the name of a variable, the further names under which weights may hold it, the best first.
using OtherNames = std::map<std::string, std::vector<std::string>>;

// The tensors of safetensors files, of the files that `*.index.json` files name, and of folders
// that hold a model in either way. A tensor with one of the `other_names` is listed under its
// variable's. Of two with one name, the first counts. Only headers are read.
absl::StatusOr<SavedTensors> ListSavedTensors(FileSystem& files,
                                              const std::vector<std::string>& paths,
                                              const OtherNames& other_names = {});

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_
