#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

enum Part { kLabel, kFeatures, kQuery, kParts };

// A row that is only to be predicted needs no label.
absl::StatusOr<std::array<Cell, kParts>> ParseRow(std::string_view line, RowBlock& block) {
  std::array<Cell, kParts> parts;
  std::vector<Cell> indices;
  std::vector<Cell> values;
  for (std::string_view word : absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty())) {
    const size_t colon = word.find(':');
    if (colon == std::string_view::npos && word.data() == line.data()) {
      parts[kLabel] = Cell::Text(word);
    } else if (absl::ConsumePrefix(&word, "qid:")) {
      parts[kQuery] = Cell::Text(word);
    } else {
      int64_t index = 0;
      const std::optional<double> value =
          colon == std::string_view::npos ? std::nullopt
                                          : ParseNumber(word.substr(colon + 1), block.file().marks);
      if (!value || !absl::SimpleAtoi(word.substr(0, colon), &index)) {
        return BadInput("found ", Quoted(word), ", but a feature is INDEX:VALUE, such as 7:0.5");
      }
      indices.push_back(Cell::Integer(index));
      values.push_back(Cell::Real(*value));
    }
  }
  parts[kFeatures] = Cell::Object(
      block.Keep<Cell>(std::array{Cell::Text("indices"), Cell::List(block.Keep<Cell>(indices)),
                                  Cell::Text("values"), Cell::List(block.Keep<Cell>(values))}));
  return parts;
}

class LibSvmSource final : public LineSource {
 public:
  using LineSource::LineSource;

  absl::Status Start(const ReadOptions& options) {
    facts_.first_index = 1;
    const absl::StatusOr<std::vector<int>> parts =
        FindColumns(options, {"label", "features", "qid"}, facts_);
    GM_RETURN_IF_ERROR(Annotate(facts_.path, parts.status()));
    part_of_column_ = *parts;
    // The model's marks come from its CSV files, and LibSVM always has decimal points.
    if (options.inherited && StatesDecimalMark(*options.inherited)) facts_.marks = {};
    // Where rows have no labels, one whose features are all zero is a blank line.
    static const LazyRE2 unlabelled = {R"(^(\s|#.*\n)*\w+:)"};
    GM_ASSIGN_OR_RETURN(const std::string_view head, text_.Peek(kBlockBytes));
    blank_lines_are_rows_ = options.keeps_empty_rows && RE2::PartialMatch(head, *unlabelled);
    return absl::OkStatus();
  }

 private:
  void ReadLine(std::string_view line, int64_t number, RowBlock& block) const override {
    if (line.starts_with('#')) return;
    line = line.substr(0, line.find('#'));
    const std::span<Cell> cells = block.AddRow(number);
    const auto parts = ParseRow(line, block);
    if (!parts.ok()) return block.Reject(block.rows() - 1, parts.status());
    for (size_t column = 0; column < cells.size(); ++column) {
      cells[column] = (*parts)[part_of_column_[column]];
    }
  }

  std::vector<int> part_of_column_;
};

}  // namespace

OpenedSource OpenLibSvm(TextStream text, const ReadOptions& options) {
  auto source = std::make_unique<LibSvmSource>(std::move(text), options);
  GM_RETURN_IF_ERROR(source->Start(options));
  return source;
}

}  // namespace gradmesh::data
