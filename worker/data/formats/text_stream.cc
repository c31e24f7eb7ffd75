#include "worker/data/formats/text_stream.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "arrow/io/compressed.h"
#include "arrow/util/compression.h"
#include "common/base/status.h"
#include "worker/data/formats/arrow_file.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kPieceBytes = 1 << 19;
// Fewer "\r" than this at the end of a piece are held back, since a "\n" may follow.
constexpr int kMostPendingReturns = 16;

int64_t CountLines(std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find('\n', at) + 1) != 0;) ++count;
  return count;
}

arrow::Result<std::shared_ptr<arrow::io::InputStream>> Decompressed(
    const std::shared_ptr<ArrowFile>& file) {
  ARROW_RETURN_NOT_OK(file->Seek(0));
  ARROW_ASSIGN_OR_RAISE(const auto start, file->Read(4));
  ARROW_RETURN_NOT_OK(file->Seek(0));
  const std::string magic = start->ToString();
  const bool is_gzip = magic.starts_with("\x1f\x8b");
  if (!is_gzip && magic != "\x28\xb5\x2f\xfd") return file;
  ARROW_ASSIGN_OR_RAISE(
      const auto codec,
      arrow::util::Codec::Create(is_gzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD));
  return arrow::io::CompressedInputStream::Make(codec.get(), file);
}

}  // namespace

absl::StatusOr<TextStream> TextStream::Open(std::unique_ptr<File> file, const std::string& path,
                                            const std::string& encoding, bool prefers_utf8) {
  const auto bytes = std::make_shared<ArrowFile>(std::move(file));
  bool is_utf8 = false;
  if (prefers_utf8 && !encoding.empty()) {
    GM_ASSIGN_OR_RETURN(TextStream trial, AtStartOf(bytes, path, ""));
    is_utf8 = trial.StartsAsUtf8();
  }
  GM_ASSIGN_OR_RETURN(TextStream stream, AtStartOf(bytes, path, is_utf8 ? "" : encoding));
  const absl::Status first = stream.ReadMore();
  if (std::string_view(stream.piece_).substr(0, 1000).find('\0') != std::string_view::npos &&
      (stream.text_.find('\0') < 1000 || (!first.ok() && stream.text_.empty()))) {
    return BadInput(stream.Place(1),
                    ": this is not text, as it contains NUL bytes; if it is UTF-16 ",
                    "with no byte order mark, set data.encoding to utf-16le or utf-16be. The ",
                    "formats are CSV, TSV, JSON Lines and LibSVM, also in gzip or zstd, and ",
                    "Parquet and npz");
  }
  GM_RETURN_IF_ERROR(first);
  if (stream.text_.starts_with("\ufeff")) stream.Take(3);
  return stream;
}

absl::StatusOr<TextStream> TextStream::AtStartOf(const std::shared_ptr<ArrowFile>& file,
                                                 const std::string& path,
                                                 const std::string& encoding) {
  const auto input = Decompressed(file);
  if (!input.ok()) return BadInput(path, ": ", input.status().message());
  TextStream stream;
  stream.path_ = path;
  stream.file_ = file;
  stream.input_ = *input;
  stream.decoder_ = std::make_unique<Decoder>(encoding);
  return stream;
}

bool TextStream::StartsAsUtf8() {
  while (!is_exhausted_ && std::ssize(text_) <= kLongestRow) {
    const bool is_valid = ReadMore().ok();
    const std::string lines = Take(std::string_view(text_).rfind('\n', unified_) + 1).text;
    // Text in UTF-16 or ISO 2022 can consist of ASCII bytes alone.
    if (absl::StrContains(lines, '\0') || absl::StrContains(lines, "\x1b$")) return false;
    if (!IsAscii(lines)) return true;
    if (!is_valid) return false;
  }
  return true;
}

absl::StatusOr<std::string_view> TextStream::Peek(int64_t bytes) {
  GM_RETURN_IF_ERROR(fault_);
  // Only the first line can be long, since the others lie within what was asked for.
  size_t first_end = text_.find('\n');
  while (!is_exhausted_ && (std::ssize(text_) < bytes || first_end == std::string::npos)) {
    const size_t searched = unified_;
    if (first_end == std::string::npos && std::ssize(text_) > kLongestRow) break;
    fault_ = ReadMore();
    GM_RETURN_IF_ERROR(fault_);
    if (first_end == std::string::npos) first_end = text_.find('\n', searched);
  }
  if (std::min(first_end, text_.size()) > kLongestRow) {
    return BadInput(Place(line_), ": this line is longer than the limit of ",
                    FormatBytes(kLongestRow));
  }
  return std::string_view(text_).substr(0, std::string_view(text_).rfind('\n', unified_) + 1);
}

TextStream::Chunk TextStream::Take(size_t bytes) {
  Chunk chunk = {std::move(text_), line_};
  text_ = chunk.text.substr(bytes);
  chunk.text.resize(bytes);
  unified_ -= bytes;
  line_ += CountLines(chunk.text);
  return chunk;
}

absl::Status TextStream::SkipLines(int64_t count) {
  while (count > 0) {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, Peek(kPieceBytes));
    if (lines.empty()) break;
    size_t end = 0;
    for (; count > 0 && end < lines.size(); --count) end = lines.find('\n', end) + 1;
    Take(end);
  }
  return absl::OkStatus();
}

std::string TextStream::Place(int64_t line) const { return FileFacts{path_}.Place(line); }

double TextStream::share_read() const { return file_->share_read(); }

absl::Status TextStream::ReadMore() {
  GM_ASSIGN_OR_RETURN(const std::string_view piece, ReadPiece());
  is_exhausted_ = piece.empty();
  const absl::Status decoded = decoder_->Decode(piece, text_);
  if (is_exhausted_ && decoded.ok()) {
    // Old DOS programs end a file with Ctrl-Z.
    if (text_.ends_with('\x1a')) text_.back() = ' ';
    if (!text_.empty() && !text_.ends_with('\n')) text_ += '\n';
  }
  UnifyLineEnds();
  return decoded.ok() ? decoded : Annotate(PlaceOfEnd(), decoded);
}

absl::StatusOr<std::string_view> TextStream::ReadPiece() {
  piece_.resize(kPieceBytes);
  const arrow::Result<int64_t> count = input_->Read(kPieceBytes, piece_.data());
  piece_.resize(count.ValueOr(0));
  if (!count.ok()) return BadInput(PlaceOfEnd(), ": cannot read on: ", count.status().message());
  return piece_;
}

// Turns each "\r" into "\n", but drops those that come right before a "\n".
void TextStream::UnifyLineEnds() {
  size_t from = std::min(text_.find('\r', unified_), text_.size());
  size_t to = from;
  while (from < text_.size()) {
    const size_t after = text_.find_first_not_of('\r', from);
    if (after == std::string::npos && text_.size() - from < kMostPendingReturns) break;
    const size_t start = std::min(after, text_.size());
    const size_t lone = start < text_.size() && text_[start] == '\n' ? 0 : start - from;
    to = std::fill_n(text_.begin() + to, lone, '\n') - text_.begin();
    from = std::min(text_.find('\r', start), text_.size());
    std::char_traits<char>::move(text_.data() + to, text_.data() + start, from - start);
    to += from - start;
  }
  text_.erase(to, from - to);
  unified_ = to;
}

std::string TextStream::PlaceOfEnd() const {
  return Place(line_ + CountLines(text_) + (text_.ends_with('\r') ? 1 : 0));
}

void ForEachLine(std::string_view lines, int64_t first_line,
                 absl::FunctionRef<void(std::string_view, int64_t)> take) {
  for (int64_t number = first_line; !lines.empty(); ++number) {
    const size_t end = lines.find('\n');
    if (const Cell line = Cell::Text(lines.substr(0, end)); line.is_text()) {
      take(line.text(), number);
    }
    lines.remove_prefix(end + 1);
  }
}

}  // namespace gradmesh::data
