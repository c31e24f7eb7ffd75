#ifndef GRADMESH_WORKER_DATA_PREPARED_FILES_H_
#define GRADMESH_WORKER_DATA_PREPARED_FILES_H_

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/storage/file_system.h"

// The files of prepared data; see docs/formats.md.
namespace gradmesh::data {

enum Split { kTrain, kEval };

// float32 numbers, or int64 ids or sparse indices, row after row.
inline constexpr std::string_view kValues = "values";
// For lists and sparse vectors: int64, where each row starts in the values, and where the last
// ends.
inline constexpr std::string_view kOffsets = "offsets";
// For sparse vectors: float32, one for each index.
inline constexpr std::string_view kWeights = "weights";

inline constexpr std::string_view kSummaryFile = "summary.pb";

// The files of one feature, which is known by its position among the sorted names.
struct FeatureFiles {
  std::string Path(Split split, std::string_view part) const {
    return JoinPath(directory,
                    absl::StrCat(split == kTrain ? "train-" : "eval-", number, ".", part));
  }

  FileSystem& files;
  std::string directory;
  int number;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARED_FILES_H_
