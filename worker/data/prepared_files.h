#ifndef GRADMESH_WORKER_DATA_PREPARED_FILES_H_
#define GRADMESH_WORKER_DATA_PREPARED_FILES_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "common/storage/file_system.h"

// The files of prepared data; see docs/formats.md.
namespace gradmesh::data {

enum Split : uint8_t { kTrain, kEval };

// float32 numbers, or int64 ids or sparse indices, row after row.
inline constexpr std::string_view kValues = "values";
// For lists and sparse vectors: int64, where each row starts in the values, and where the last
// ends.
inline constexpr std::string_view kOffsets = "offsets";
// For sparse vectors: float32, one for each index.
inline constexpr std::string_view kWeights = "weights";
// Of the name "": int64, for each bad row the number of good ones before it.
inline constexpr std::string_view kGaps = "gaps";

inline constexpr std::string_view kSummaryFile = "summary.pb";

// The ids that stand for no word. The last two exist only where some text has a start or an end.
inline constexpr int64_t kPaddingId = 0;
inline constexpr int64_t kUnseenId = 1;
inline constexpr int64_t kStartId = 2;
inline constexpr int64_t kEndId = 3;

// The files of one feature.
struct FeatureFiles {
  std::string Path(Split split, std::string_view part) const;

  FileSystem& files;
  std::string directory;
  std::string name;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARED_FILES_H_
