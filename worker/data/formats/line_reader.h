#ifndef GRADMESH_WORKER_DATA_FORMATS_LINE_READER_H_
#define GRADMESH_WORKER_DATA_FORMATS_LINE_READER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "arrow/io/type_fwd.h"
#include "common/storage/file_system.h"

namespace gradmesh::data {

// Streams the lines of a UTF-8 text file, which may be compressed, and may end its lines in any
// way.
class LineReader {
 public:
  static constexpr int64_t kLongestLine = 64'000'000;

  static absl::StatusOr<LineReader> Open(FileSystem& files, const std::string& path);

  // Without its line end, and valid until the next call. Nothing at the end of the file.
  absl::StatusOr<std::optional<std::string_view>> Next();
  // The same, passing over blank lines.
  absl::StatusOr<std::optional<std::string_view>> NextFilled();

  const std::string& path() const { return path_; }
  // The number of the line last returned, from 1.
  int64_t line() const { return line_; }
  // "PATH:LINE"
  std::string Place() const { return Place(line_); }
  std::string Place(int64_t line) const;

 private:
  LineReader(std::string path, std::shared_ptr<arrow::io::InputStream> input)
      : path_(std::move(path)), input_(std::move(input)) {}

  absl::Status Refill();

  std::string path_;
  std::shared_ptr<arrow::io::InputStream> input_;
  std::string buffer_;
  size_t start_ = 0;
  bool at_end_ = false;
  char line_end_ = '\n';
  int64_t line_ = 0;
};

// The name without ".gz" or ".zst".
std::string_view WithoutCompression(std::string_view path);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_LINE_READER_H_
