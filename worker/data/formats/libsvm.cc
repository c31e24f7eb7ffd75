// Lines of the form "LABEL [qid:N] INDEX:VALUE ... [# comment]".

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "arrow/array/array_binary.h"
#include "arrow/array/array_nested.h"
#include "arrow/array/array_primitive.h"
#include "arrow/buffer.h"
#include "arrow/record_batch.h"
#include "arrow/type.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {
namespace {

// The rows of one block, in the layout of Arrow's arrays.
class Rows {
 public:
  // Returns whether the line holds a row.
  absl::StatusOr<bool> Add(std::string_view line) {
    bool has_label = false;
    for (const std::string_view word : absl::StrSplit(line.substr(0, line.find('#')),
                                                      absl::ByAnyChar(" \t"), absl::SkipEmpty())) {
      const size_t colon = word.find(':');
      if (!std::exchange(has_label, true)) {
        if (colon != std::string_view::npos) {
          return BadInput("found ", Quoted(word), ", but a line starts with its label");
        }
        labels_ += word;
      } else if (!word.starts_with("qid:") &&
                 (colon == std::string_view::npos ||
                  !absl::SimpleAtoi(word.substr(0, colon), &indices_.emplace_back()) ||
                  !absl::SimpleAtod(word.substr(colon + 1), &values_.emplace_back()))) {
        return BadInput("found ", Quoted(word), ", but a feature is INDEX:VALUE, such as 7:0.5");
      }
    }
    if (has_label) {
      label_ends_.push_back(static_cast<int32_t>(labels_.size()));
      row_ends_.push_back(static_cast<int32_t>(indices_.size()));
    }
    return has_label;
  }

  std::shared_ptr<arrow::RecordBatch> Finish() && {
    const int64_t rows = std::ssize(row_ends_) - 1;
    const int64_t entries = std::ssize(indices_);
    const auto ends = arrow::Buffer::FromVector(std::move(row_ends_));
    const auto list = [&](const std::shared_ptr<arrow::Array>& items) {
      return std::make_shared<arrow::ListArray>(arrow::list(items->type()), rows, ends, items);
    };
    const auto label = std::make_shared<arrow::BinaryArray>(
        rows, arrow::Buffer::FromVector(std::move(label_ends_)),
        arrow::Buffer::FromString(std::move(labels_)));
    const arrow::ArrayVector members = {
        list(std::make_shared<arrow::Int64Array>(entries,
                                                 arrow::Buffer::FromVector(std::move(indices_)))),
        list(std::make_shared<arrow::DoubleArray>(entries,
                                                  arrow::Buffer::FromVector(std::move(values_))))};
    const auto features =
        arrow::StructArray::Make(members, std::vector<std::string>{"indices", "values"})
            .ValueOrDie();
    return arrow::RecordBatch::Make(
        arrow::schema({{"label", label->type()}, {"features", features->type()}}), rows,
        {label, features});
  }

 private:
  std::string labels_;
  std::vector<int32_t> label_ends_ = {0};
  std::vector<int64_t> indices_;
  std::vector<double> values_;
  std::vector<int32_t> row_ends_ = {0};
};

class LibSvmSource final : public RowSource {
 public:
  explicit LibSvmSource(LineReader lines) : lines_(std::move(lines)) {}

  absl::StatusOr<std::optional<RowBlock>> Next() override {
    RowBlock block = {.path = lines_.path(), .first_index = 1};
    Rows rows;
    for (size_t bytes = 0; bytes < kBlockBytes;) {
      GM_ASSIGN_OR_RETURN(const std::optional<std::string_view> line, lines_.NextFilled());
      if (!line) break;
      const absl::StatusOr<bool> is_row = rows.Add(*line);
      if (!is_row.ok()) return Annotate(lines_.Place(), is_row.status());
      if (!*is_row) continue;
      block.lines.push_back(lines_.line());
      bytes += line->size();
    }
    if (block.lines.empty()) return std::nullopt;
    block.columns = std::move(rows).Finish();
    return block;
  }

 private:
  LineReader lines_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowSource>> OpenLibSvm(LineReader lines,
                                                      const ReadOptions& options) {
  const std::vector<std::string> columns = {"label", "features"};
  for (const std::string& name : options.wanted_columns) {
    if (std::ranges::count(columns, name) == 0) return MissingColumn(lines.path(), name, columns);
  }
  return std::make_unique<LibSvmSource>(std::move(lines));
}

}  // namespace gradmesh::data
