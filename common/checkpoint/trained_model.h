#ifndef GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_
#define GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/model.pb.h"

// Reads the folder of a trained model. Errors are INVALID_ARGUMENT.
namespace gradmesh::checkpoint {

absl::StatusOr<v1::ModelManifest> ReadModelManifest(FileSystem& files, const std::string& folder);

// By the feature that owns it, the word of each id.
using Vocabularies = std::map<std::string, std::vector<std::string>>;

// Reads those of a folder of prepared data.
absl::StatusOr<Vocabularies> ReadVocabularies(FileSystem& files, const v1::DataSummary& data);

// How a model turns cells into numbers.
struct Encoding {
  v1::ModelManifest manifest;
  Vocabularies vocabularies;
  std::string digest;
};

// With `only`, it leaves out the vocabularies that these features do not use.
absl::StatusOr<Encoding> ReadEncoding(FileSystem& files, const std::string& folder,
                                      const std::optional<std::set<std::string>>& only = {});

// The job that applies the model in `folder`. It lacks `apply` and its rows.
v1::JobSpec JobToApply(const v1::ModelManifest& manifest, const std::string& folder);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_
