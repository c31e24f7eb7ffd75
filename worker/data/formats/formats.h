// The reader of each data format, and base classes for the text formats. Callers use OpenRows
// in row_source.h, which picks the reader.

#ifndef GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
#define GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_

#include <memory>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "worker/data/formats/decimal_mark.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/formats/text_stream.h"

namespace gradmesh::data {

OpenedSource OpenCsv(TextStream text, const ReadOptions& options);
OpenedSource OpenJsonLines(TextStream text, const ReadOptions& options);
OpenedSource OpenLibSvm(TextStream text, const ReadOptions& options);
OpenedSource OpenParquet(std::unique_ptr<File> file, const std::string& path,
                         const ReadOptions& options);
OpenedSource OpenNpz(const File& file, const std::string& path, const ReadOptions& options);
OpenedSource OpenStagedRows(std::unique_ptr<File> file, const std::string& path,
                            const ReadOptions& options);

// Returns a path's extension in lower case, ignoring a final .gz or .zst.
std::string ExtensionOf(const std::string& path);

// The base class of the formats that are text.
class TextSource : public RowSource {
 public:
  TextSource(TextStream text, const ReadOptions& options) : text_(std::move(text)) {
    facts_ = {.path = text_.path(), .marks = StatedMarks(options.spec)};
  }

  double share_read() const override { return text_.share_read(); }

 protected:
  // Returns the next whole lines. Blank lines at the end of the file are never rows, so blank lines
  // are held back until more text follows.
  absl::StatusOr<std::string_view> PeekLines(int64_t bytes) {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, text_.Peek(bytes));
    if (!blank_lines_are_rows_) return lines;
    const size_t last = lines.find_last_not_of(" \t\n");
    if (last != std::string_view::npos) return lines.substr(0, lines.find('\n', last) + 1);
    return text_.is_exhausted() ? "" : lines;
  }

  TextStream text_;
  // This is set for a file in which a row with no value can only be written as a blank line.
  bool blank_lines_are_rows_ = false;
};

// The base class of the formats that have one row on each line.
class LineSource : public TextSource {
 public:
  using TextSource::TextSource;

  absl::StatusOr<Parser> Next() final {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, PeekLines(kBlockBytes));
    if (lines.empty()) return nullptr;
    return [this, chunk = text_.Take(lines.size())](RowBlock& block) {
      std::string_view rest = chunk.text;
      for (int64_t number = chunk.first_line; !rest.empty(); ++number) {
        const size_t end = rest.find('\n');
        const Cell line = Cell::Text(rest.substr(0, end));
        if (line.is_text() || blank_lines_are_rows_) ReadLine(line.text(), number, block);
        rest.remove_prefix(end + 1);
      }
      return absl::OkStatus();
    };
  }

 protected:
  // Adds the row of a line to the block, on any thread. The line is trimmed, and is empty only
  // where blank lines are rows.
  virtual void ReadLine(std::string_view line, int64_t number, RowBlock& block) const = 0;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
