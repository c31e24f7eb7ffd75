// Reads the folder of a trained model, for inference or a warm start. A folder that is missing or
// damaged gives INVALID_ARGUMENT, since the user has named it.

#ifndef GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_
#define GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/model.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::checkpoint {

// Reads model.json, and upgrades the job in it if it is of an earlier version.
absl::StatusOr<v1::ModelManifest> ReadModelManifest(FileSystem& files, const std::string& folder);

// Reads, parses and verifies a Program file of at most `limit` bytes: a trained model's, or one
// that was exported from PyTorch. If `bytes` is not null, it receives the file's contents.
absl::StatusOr<v1::Program> ReadProgramFile(FileSystem& files, const std::string& path,
                                            int64_t limit = INT32_MAX,
                                            std::string* bytes = nullptr);

// The word of each id, keyed by the feature that owns the vocabulary.
using Vocabularies = std::map<std::string, std::vector<std::string>>;

// Reads the vocabularies in a folder of prepared data. Errors in reading the file keep their code.
absl::StatusOr<Vocabularies> ReadVocabularies(FileSystem& files, const v1::DataSummary& data);

// All that decides how a trained model turns cells into numbers.
struct Encoding {
  v1::ModelManifest manifest;
  Vocabularies vocabularies;
  // The digest covers model.json and vocabularies.json.
  std::string digest;
};

// With `only`, vocabularies that those features do not use are left out.
absl::StatusOr<Encoding> ReadEncoding(FileSystem& files, const std::string& folder,
                                      const std::optional<std::set<std::string>>& only = {});

// Returns the job that runs inference with the model in `folder`. The caller adds `apply` and the
// files in `data.train`.
v1::JobSpec JobToApply(const v1::ModelManifest& manifest, const std::string& folder);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_TRAINED_MODEL_H_
