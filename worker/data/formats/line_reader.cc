#include "worker/data/formats/line_reader.h"

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "arrow/buffer.h"
#include "arrow/io/compressed.h"
#include "arrow/io/interfaces.h"
#include "arrow/result.h"
#include "arrow/util/compression.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kReadBytes = 1 << 20;

class FileStream final : public arrow::io::InputStream {
 public:
  explicit FileStream(std::unique_ptr<File> file) : file_(std::move(file)) {}

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> Tell() const override { return offset_; }

  arrow::Result<int64_t> Read(int64_t size, void* out) override {
    const absl::StatusOr<int64_t> count =
        file_->ReadAt(offset_, {static_cast<char*>(out), static_cast<size_t>(size)});
    if (!count.ok()) return arrow::Status::IOError(count.status().message());
    offset_ += *count;
    return *count;
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t size) override {
    std::string bytes(size, '\0');
    ARROW_ASSIGN_OR_RAISE(const int64_t count, Read(size, bytes.data()));
    bytes.resize(count);
    return arrow::Buffer::FromString(std::move(bytes));
  }

 private:
  const std::unique_ptr<File> file_;
  int64_t offset_ = 0;
};

arrow::Result<std::shared_ptr<arrow::io::InputStream>> Decompressed(
    std::string_view path, std::shared_ptr<arrow::io::InputStream> input) {
  if (WithoutCompression(path) == path) return input;
  ARROW_ASSIGN_OR_RAISE(const auto codec, arrow::util::Codec::Create(
                                              path.ends_with(".gz") ? arrow::Compression::GZIP
                                                                    : arrow::Compression::ZSTD));
  return arrow::io::CompressedInputStream::Make(codec.get(), input);
}

}  // namespace

absl::StatusOr<LineReader> LineReader::Open(FileSystem& files, const std::string& path) {
  GM_ASSIGN_OR_RETURN(auto file, AsBadInput(files.Open(path, FileSystem::Mode::kRead)));
  const auto input = Decompressed(path, std::make_shared<FileStream>(std::move(file)));
  if (!input.ok()) return BadInput(path, ": ", input.status().message());
  LineReader reader(path, *input);
  GM_RETURN_IF_ERROR(reader.Refill());

  const std::string_view head = reader.buffer_;
  if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff")) {
    return BadInput(path, ": this file is UTF-16 text; save it as UTF-8");
  }
  if (head.substr(0, 1000).find('\0') != std::string_view::npos) {
    return BadInput(path, ": this is not UTF-8 text, for it has zero bytes; the formats are CSV, ",
                    "JSON Lines and LibSVM, compressed only if named .gz or .zst");
  }
  if (head.starts_with("\xef\xbb\xbf")) reader.start_ = 3;
  const size_t first_end = head.find_first_of("\r\n");
  if (first_end != std::string_view::npos && head[first_end] == '\r' &&
      head.find_first_not_of('\r', first_end) != head.find('\n', first_end)) {
    reader.line_end_ = '\r';
  }
  return reader;
}

absl::StatusOr<std::optional<std::string_view>> LineReader::Next() {
  size_t end = buffer_.find(line_end_, start_);
  while (end == std::string::npos && !at_end_) {
    const size_t searched = buffer_.size() - start_;
    if (searched > kLongestLine) {
      return BadInput(Place(line_ + 1), ": this line is longer than the limit of ",
                      FormatBytes(kLongestLine));
    }
    GM_RETURN_IF_ERROR(Refill());
    end = buffer_.find(line_end_, searched);
  }
  if (start_ >= buffer_.size()) return std::nullopt;
  end = std::min(end, buffer_.size());
  std::string_view text = std::string_view(buffer_).substr(start_, end - start_);
  start_ = end + 1;
  ++line_;
  while (text.ends_with('\r')) text.remove_suffix(1);
  return text;
}

absl::StatusOr<std::optional<std::string_view>> LineReader::NextFilled() {
  while (true) {
    GM_ASSIGN_OR_RETURN(const std::optional<std::string_view> text, Next());
    if (!text || !absl::StripLeadingAsciiWhitespace(*text).empty()) return text;
  }
}

std::string LineReader::Place(int64_t line) const { return absl::StrCat(path_, ":", line); }

absl::Status LineReader::Refill() {
  buffer_.erase(0, std::exchange(start_, 0));
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kReadBytes);
  const arrow::Result<int64_t> count = input_->Read(kReadBytes, buffer_.data() + kept);
  if (!count.ok()) {
    return BadInput(Place(line_ + 1), ": cannot read on: ", count.status().message());
  }
  buffer_.resize(kept + *count);
  at_end_ = *count == 0;
  return absl::OkStatus();
}

std::string_view WithoutCompression(std::string_view path) {
  return path.ends_with(".gz") ? absl::StripSuffix(path, ".gz") : absl::StripSuffix(path, ".zst");
}

}  // namespace gradmesh::data
