// The layout of a folder of prepared data; see docs/formats.md. Each feature has up to three files
// for each split, which differ in the suffixes below.

#ifndef GRADMESH_WORKER_DATA_PREPARED_FILES_H_
#define GRADMESH_WORKER_DATA_PREPARED_FILES_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "common/storage/file_system.h"

namespace gradmesh::data {

enum Split : uint8_t { kTrain, kEval };

// The values are numbers (float32 or float64), int64 ids or sparse indices, or the bytes of
// image or sound files, row after row.
inline constexpr std::string_view kValues = "values";
// Lists and sparse vectors have int64 offsets: where each row starts among the values, and where
// the last one ends.
inline constexpr std::string_view kOffsets = "offsets";
// Image and sound files have int64 extents, which are their offsets among the bytes. The offsets of
// a sound count its samples, which are not stored.
inline constexpr std::string_view kExtents = "extents";
// Sparse vectors have a float32 weight for each index.
inline constexpr std::string_view kWeights = "weights";
// The gaps are stored under the empty feature name. For each bad row, they hold the number of good
// rows before it, as an int64.
inline constexpr std::string_view kGaps = "gaps";
// For predictions from images or sounds, the empty feature name also has a line for each good row.
// The line is the file's path as a JSON string, or is empty if the row comes from a table.
inline constexpr std::string_view kFileNames = "names";

// These ids are reserved in a vocabulary. kStartId and kEndId are reserved only if one of its
// features needs start or end tokens.
inline constexpr int64_t kPaddingId = 0;
inline constexpr int64_t kUnseenId = 1;
inline constexpr int64_t kStartId = 2;
inline constexpr int64_t kEndId = 3;

// Returns the name of one of a feature's files.
std::string FeatureFileName(std::string_view feature, Split split, std::string_view part);

// Locates the files of one feature while they are being written.
struct FeatureFiles {
  std::string Path(Split split, std::string_view part) const;

  FileSystem& files;
  std::string directory;
  std::string name;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARED_FILES_H_
