// Finds the tensors that a job's `model.weights` offers, in single or sharded safetensors files.
// Missing or malformed files give INVALID_ARGUMENT.

#ifndef GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_
#define GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/storage/safetensors.h"

namespace gradmesh {

// The files that one entry of `model.weights` stands for.
struct WeightFiles {
  std::string index;  // The *.index.json, or empty if the weights are not sharded.
  std::set<std::string> parts;
};
absl::StatusOr<WeightFiles> FindWeightFiles(FileSystem& files, const std::string& path);

// Returns whether a name is that of a model's weights, of one of their shards, or of their index.
bool IsWeightsName(std::string_view name);

// Returns the folder of a file with such a name, and any other path as it is.
std::string ModelFolderOf(const std::string& path);

// Returns that folder if gradmesh trained the model in it, and otherwise an empty string.
absl::StatusOr<std::string> TrainedFolderOf(FileSystem& files, const std::string& path);

// A model with vocabularies stores its DataSummary's `encoding_digest` under this key in the
// metadata of its weights.
inline constexpr const char* kEncodingDigestKey = "gradmesh_encoding";

// The location of a saved tensor.
struct SavedTensor {
  std::string path;
  safetensors::Entry entry;
  // This is empty unless the file's metadata has kEncodingDigestKey.
  std::string encoding_digest;
};

using SavedTensors = std::map<std::string, SavedTensor>;

// Maps a variable's name to the other names under which weights may hold it, best match first.
using OtherNames = std::map<std::string, std::vector<std::string>>;

// Lists the tensors in `paths`, each a safetensors file, a `*.index.json` or a folder with either.
// A tensor that has one of the `other_names` is listed under its variable's name. If two have the
// same name, the first wins. Only headers are read.
absl::StatusOr<SavedTensors> ListSavedTensors(FileSystem& files,
                                              const std::vector<std::string>& paths,
                                              const OtherNames& other_names = {});

// Keeps a file open from one tensor to the next, so that an object store is read in long runs.
class LastOpenFile {
 public:
  explicit LastOpenFile(FileSystem& files) : files_(files) {}

  // The result is valid until the next call.
  absl::StatusOr<const File*> Open(const std::string& path) {
    if (path != path_) {
      GM_ASSIGN_OR_RETURN(file_, files_.Open(path));
      path_ = path;
    }
    return file_.get();
  }

 private:
  FileSystem& files_;
  std::string path_;
  std::unique_ptr<File> file_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_WEIGHT_FILES_H_
