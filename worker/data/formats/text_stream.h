// Reads text files for all the text formats, with decompression, decoding and line numbers.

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

// Presents a file as UTF-8 in which every line ends in "\n". The file may be compressed with gzip
// or zstd, and have any line ends. It is read as UTF-8, unless a byte order mark or the job names
// another encoding. The class is not thread-safe.
class TextStream {
 public:
  struct Chunk {
    std::string text;
    int64_t first_line;
  };

  // `encoding` is as in Decoder. With `prefers_utf8` it is only a fallback, which applies if the
  // file's first line beyond ASCII is not valid UTF-8.
  static absl::StatusOr<TextStream> Open(std::unique_ptr<File> file, const std::string& path,
                                         const std::string& encoding = "",
                                         bool prefers_utf8 = false);

  // Returns the whole lines in about the next `bytes`, without consuming them. There is at least
  // one unless the file has ended. The view is valid until the next call. After an error, every
  // call returns that error.
  absl::StatusOr<std::string_view> Peek(int64_t bytes);
  // Returns whether the last Peek has reached the end of the file.
  bool is_exhausted() const { return is_exhausted_; }
  // Consumes and returns the first `bytes` of what Peek has shown.
  Chunk Take(size_t bytes);
  absl::Status SkipLines(int64_t count);

  const std::string& path() const { return path_; }
  // Returns the number of the next line, counted from 1.
  int64_t line() const { return line_; }
  std::string Place(int64_t line) const;
  double share_read() const;

 private:
  TextStream() = default;

  // Creates a stream that has decoded nothing yet.
  static absl::StatusOr<TextStream> AtStartOf(const std::shared_ptr<ArrowFile>& file,
                                              const std::string& path, const std::string& encoding);
  // Returns whether the first line beyond ASCII is valid UTF-8. This consumes the stream.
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
