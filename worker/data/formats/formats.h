#ifndef GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
#define GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_

#include <memory>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "worker/data/formats/decimal_mark.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/formats/text_stream.h"

// One function for each format.
namespace gradmesh::data {

OpenedSource OpenCsv(TextStream text, const ReadOptions& options);
OpenedSource OpenJsonLines(TextStream text, const ReadOptions& options);
OpenedSource OpenLibSvm(TextStream text, const ReadOptions& options);
OpenedSource OpenParquet(std::unique_ptr<File> file, const std::string& path,
                         const ReadOptions& options);
OpenedSource OpenNpz(const File& file, const std::string& path, const ReadOptions& options);
OpenedSource OpenStagedRows(std::unique_ptr<File> file, const std::string& path,
                            const ReadOptions& options);

// In lower case, and without that of a compression.
std::string ExtensionOf(const std::string& path);

// What the formats of text have in common.
class TextSource : public RowSource {
 public:
  TextSource(TextStream text, const ReadOptions& options) : text_(std::move(text)) {
    facts_ = {.path = text_.path(), .marks = StatedMarks(options.spec)};
  }

  double share_read() const override { return text_.share_read(); }

 protected:
  // The next whole lines. Blank lines at the end of the file are never rows, so those that could
  // be there are held back.
  absl::StatusOr<std::string_view> PeekLines(int64_t bytes) {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, text_.Peek(bytes));
    if (!blank_lines_are_rows_) return lines;
    const size_t last = lines.find_last_not_of(" \t\n");
    if (last != std::string_view::npos) return lines.substr(0, lines.find('\n', last) + 1);
    return text_.is_exhausted() ? "" : lines;
  }

  TextStream text_;
  // Set for a file in which a row with no value can only look like that.
  bool blank_lines_are_rows_ = false;
};

// A format with one row on each line.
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
  // The line is trimmed. It is empty only where blank lines are rows.
  virtual void ReadLine(std::string_view line, int64_t number, RowBlock& block) const = 0;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
