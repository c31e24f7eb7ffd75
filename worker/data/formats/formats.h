#ifndef GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
#define GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_

#include <memory>
#include <string>
#include <utility>

#include "common/base/status.h"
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

// In lower case, and without that of a compression.
std::string ExtensionOf(const std::string& path);

// The marks that the job states, or that follow from those.
NumberMarks StatedMarks(const v1::DataSpec& spec);

// What the formats of text have in common.
class TextSource : public RowSource {
 public:
  TextSource(TextStream text, const ReadOptions& options) : text_(std::move(text)) {
    facts_ = {.path = text_.path(), .marks = StatedMarks(options.spec)};
  }

  double share_read() const override { return text_.share_read(); }
  std::string Warning() const override { return text_.Warning(); }

 protected:
  TextStream text_;
};

// A format with one row on each line.
class LineSource : public TextSource {
 public:
  using TextSource::TextSource;

  absl::StatusOr<Parser> Next() final {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, text_.Peek(kBlockBytes));
    if (lines.empty()) return nullptr;
    return [this, chunk = text_.Take(lines.size())](RowBlock& block) {
      ForEachLine(chunk.text, chunk.first_line,
                  [&](std::string_view line, int64_t number) { ReadLine(line, number, block); });
      return absl::OkStatus();
    };
  }

 protected:
  // The line is trimmed, and not empty.
  virtual void ReadLine(std::string_view line, int64_t number, RowBlock& block) const = 0;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_FORMATS_H_
