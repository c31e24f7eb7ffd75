#ifndef GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_
#define GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "arrow/type_fwd.h"
#include "common/storage/file_system.h"
#include "worker/data/formats/line_reader.h"

namespace gradmesh::data {

// Some rows of a file, in Arrow's columns.
struct RowBlock {
  std::string path;
  // Has the wanted columns, under their names.
  std::shared_ptr<arrow::RecordBatch> columns;
  // For each row, the line on which it starts.
  std::vector<int64_t> lines;
  // The number that this format gives the first index of a sparse vector.
  int64_t first_index = 0;
};

struct ReadOptions {
  std::vector<std::string> wanted_columns;  // Each once.
  std::string format;                       // Found from the file if empty.
  std::string delimiter;                    // Likewise.
  std::vector<std::string> column_names;    // Of a file with no header.
};

// One data file. Errors in it are INVALID_ARGUMENT, and name the file and the line.
class RowSource {
 public:
  // Text of about this size is parsed at a time.
  static constexpr size_t kBlockBytes = 1 << 20;

  virtual ~RowSource() = default;

  // Nothing at the end of the file.
  virtual absl::StatusOr<std::optional<RowBlock>> Next() = 0;
};

absl::StatusOr<std::unique_ptr<RowSource>> OpenRows(FileSystem& files, const std::string& path,
                                                    ReadOptions options);

// One for each format.
absl::StatusOr<std::unique_ptr<RowSource>> OpenCsv(LineReader lines, const ReadOptions& options);
absl::StatusOr<std::unique_ptr<RowSource>> OpenJsonLines(LineReader lines,
                                                         const ReadOptions& options);
absl::StatusOr<std::unique_ptr<RowSource>> OpenLibSvm(LineReader lines, const ReadOptions& options);

absl::Status MissingColumn(std::string_view place, std::string_view wanted,
                           const std::vector<std::string>& present);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_
