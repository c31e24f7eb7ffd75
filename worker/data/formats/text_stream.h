#ifndef GRADMESH_WORKER_DATA_FORMATS_TEXT_STREAM_H_
#define GRADMESH_WORKER_DATA_FORMATS_TEXT_STREAM_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "arrow/io/type_fwd.h"
#include "common/storage/file_system.h"
#include "worker/data/formats/decoder.h"

namespace gradmesh::data {

class ArrowFile;

// A text file as UTF-8 in which every line ends in "\n". The file may be compressed and have any
// line ends. It is UTF-8 too, unless a byte order mark or the job names another encoding.
class TextStream {
 public:
  struct Chunk {
    std::string text;
    int64_t first_line;
  };

  // `encoding` is as in Decoder. With `prefers_utf8`, it is that of other files, and holds for this
  // one only if its first line beyond ASCII is not UTF-8.
  static absl::StatusOr<TextStream> Open(std::unique_ptr<File> file, const std::string& path,
                                         const std::string& encoding = "",
                                         bool prefers_utf8 = false);

  // The whole lines in about the next `bytes`, and at least one unless the file has ended. They
  // last until the next call. After an error, every call gives that error.
  absl::StatusOr<std::string_view> Peek(int64_t bytes);
  // Whether the last Peek has reached the end.
  bool is_exhausted() const { return is_exhausted_; }
  // Of what Peek has shown.
  Chunk Take(size_t bytes);
  absl::Status SkipLines(int64_t count);

  const std::string& path() const { return path_; }
  // The number of the next one, from 1.
  int64_t line() const { return line_; }
  std::string Place(int64_t line) const;
  double share_read() const;

 private:
  TextStream() = default;

  // Reads nothing yet.
  static absl::StatusOr<TextStream> AtStartOf(const std::shared_ptr<ArrowFile>& file,
                                              const std::string& path, const std::string& encoding);
  // Uses the stream up.
  bool StartsAsUtf8();
  absl::Status ReadMore();
  absl::StatusOr<std::string_view> ReadPiece();
  void UnifyLineEnds();
  std::string PlaceOfEnd() const;

  std::string path_;
  std::shared_ptr<ArrowFile> file_;
  std::shared_ptr<arrow::io::InputStream> input_;
  std::unique_ptr<Decoder> decoder_;
  std::string piece_;
  std::string text_;
  size_t unified_ = 0;  // Up to here, `text_` has no "\r".
  int64_t line_ = 1;
  bool is_exhausted_ = false;
  absl::Status fault_;
};

// Calls `take` with each line that is not blank, trimmed, and with its number.
void ForEachLine(std::string_view lines, int64_t first_line,
                 absl::FunctionRef<void(std::string_view, int64_t)> take);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_TEXT_STREAM_H_
