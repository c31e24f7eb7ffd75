// Arrow splits the fields. We find the rows first, because Arrow neither counts lines nor takes a
// delimiter of several characters.

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "arrow/array/array_binary.h"
#include "arrow/buffer.h"
#include "arrow/csv/options.h"
#include "arrow/csv/reader.h"
#include "arrow/io/memory.h"
#include "arrow/record_batch.h"
#include "arrow/table.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {
namespace {

// Stands for the file's delimiter in the text that Arrow is given.
constexpr char kSeparator = '\x1f';

// The one that cuts the first line into the most fields, not counting quoted text.
std::string DetectDelimiter(std::string_view line) {
  std::string best = ",";
  int most = 0;
  for (const std::string_view candidate : {",", "\t", ";", "|", "::"}) {
    int count = 0;
    bool quoted = false;
    for (size_t at = 0; at < line.size(); ++at) {
      quoted ^= line[at] == '"';
      count += !quoted && line.substr(at).starts_with(candidate);
    }
    if (count > most) std::tie(best, most) = std::pair(candidate, count);
  }
  return best;
}

class CsvSource final : public RowSource {
 public:
  CsvSource(LineReader lines, const ReadOptions& options)
      : lines_(std::move(lines)),
        wanted_(options.wanted_columns),
        delimiter_(options.delimiter),
        names_(options.column_names),
        has_header_(names_.empty()) {}

  absl::Status Start() {
    if (has_header_) GM_RETURN_IF_ERROR(ReadHeader());
    const std::string place = has_header_ ? lines_.Place() : lines_.path() + ": in data.columns";
    for (const std::string& name : wanted_) {
      const auto count = std::ranges::count(names_, name);
      if (count > 1) return BadInput(place, ": ", count, " columns are named ", Quoted(name));
      if (count == 1) continue;
      double number = 0;
      const bool is_data = has_header_ && absl::SimpleAtod(names_[0], &number);
      return BadInput(MissingColumn(place, name, names_).message(),
                      is_data ? ". If the file has no header, name its columns in data.columns"
                      : std::ranges::count(names_, "") > 1 ? ". The first line must be the header"
                                                           : "",
                      names_.size() == 1 ? ". If that is several, set data.delimiter" : "");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<RowBlock>> Next() override {
    RowBlock block = {.path = lines_.path()};
    std::string text;
    while (text.size() < kBlockBytes) {
      GM_ASSIGN_OR_RETURN(const std::optional<Row> row, AppendRow(text));
      if (!row) break;
      if (row->fields != names_.size()) {
        return BadInput(lines_.Place(row->line), ": found ", Counted(row->fields, "field"),
                        ", but ", has_header_ ? "the header" : "data.columns", " has ",
                        names_.size(), "; fields are separated by ", Quoted(delimiter_),
                        ", and quoted if they contain it");
      }
      block.lines.push_back(row->line);
    }
    if (block.lines.empty()) return std::nullopt;
    GM_ASSIGN_OR_RETURN(block.columns, Parse(std::move(text), names_, wanted_, block.lines));
    if (!has_header_ && !std::exchange(has_rows_, true) && StartsWithNames(*block.columns)) {
      return BadInput(lines_.Place(block.lines[0]),
                      ": this line is a header, but data.columns is for ",
                      "files that have none; leave it out");
    }
    return block;
  }

 private:
  struct Row {
    int64_t line;
    size_t fields = 1;
    bool quoted = false;   // The scan is inside quotes.
    bool runs_on = false;  // A field goes on after a quote that closed on a later line.
  };

  static std::string_view FirstCell(const arrow::Array& column) {
    return absl::StripAsciiWhitespace(static_cast<const arrow::BinaryArray&>(column).GetView(0));
  }

  bool StartsWithNames(const arrow::RecordBatch& columns) const {
    return std::ranges::all_of(wanted_, [&](const std::string& name) {
      return absl::EqualsIgnoreCase(FirstCell(*columns.GetColumnByName(name)), name);
    });
  }

  absl::Status ReadHeader() {
    std::string text;
    GM_ASSIGN_OR_RETURN(const std::optional<Row> header, AppendRow(text));
    if (!header) return BadInput(lines_.path(), ": the file is empty");
    std::vector<std::string> numbers;
    numbers.reserve(header->fields);
    for (size_t i = 0; i < header->fields; ++i) numbers.push_back(absl::StrCat(i));
    GM_ASSIGN_OR_RETURN(const auto fields,
                        Parse(std::move(text), numbers, numbers, {header->line}));
    for (const auto& field : fields->columns()) names_.emplace_back(FirstCell(*field));
    return absl::OkStatus();
  }

  // Appends the next row that is not blank, with kSeparator between its fields.
  absl::StatusOr<std::optional<Row>> AppendRow(std::string& text) {
    GM_ASSIGN_OR_RETURN(std::optional<std::string_view> line, lines_.NextFilled());
    if (!line) return std::nullopt;
    if (delimiter_.empty()) delimiter_ = DetectDelimiter(*line);
    const size_t start = text.size();
    Row row = {.line = lines_.line()};
    AppendLine(*line, row, text);
    while (row.quoted) {
      GM_ASSIGN_OR_RETURN(line, lines_.Next());
      if (!line || text.size() - start > LineReader::kLongestLine) {
        return BadInput(lines_.Place(row.line), ": a quote opens here and is never closed");
      }
      AppendLine(*line, row, text);
    }
    if (!row.runs_on) return row;
    return BadInput(
        lines_.Place(row.line), ": a quote opens here and closes in the middle of a field by line ",
        lines_.line(), "; if it is part of the text, quote the field and write the quote twice");
  }

  // As in Arrow, a quote opens only at the start of a field. Spaces before it are dropped.
  void AppendLine(std::string_view line, Row& row, std::string& text) const {
    bool field_start = !row.quoted;
    for (size_t at = 0; at < line.size(); ++at) {
      const char letter = line[at];
      if (row.quoted) {
        const bool doubled = letter == '"' && at + 1 < line.size() && line[at + 1] == '"';
        text.append(doubled ? 2 : 1, letter);
        at += doubled;
        row.quoted = letter != '"' || doubled;
        const std::string_view rest = line.substr(at + 1);
        const size_t spaces = std::min(rest.find_first_not_of(' '), rest.size());
        row.runs_on |= !row.quoted && lines_.line() != row.line && spaces < rest.size() &&
                       !rest.starts_with(delimiter_) &&
                       !rest.substr(spaces).starts_with(delimiter_);
      } else if (letter == delimiter_[0] && line.substr(at).starts_with(delimiter_)) {
        text += kSeparator;
        at += delimiter_.size() - 1;
        ++row.fields;
        field_start = true;
      } else if (!field_start || letter != ' ') {
        text += letter;
        row.quoted = field_start && letter == '"';
        field_start = false;
      }
    }
    text += '\n';
  }

  // Cells stay text, so that "007" keeps its zeros, and a bad one can be shown as it was written.
  absl::StatusOr<std::shared_ptr<arrow::RecordBatch>> Parse(
      std::string text, const std::vector<std::string>& names,
      const std::vector<std::string>& wanted, const std::vector<int64_t>& lines) const {
    auto read = arrow::csv::ReadOptions::Defaults();
    read.use_threads = false;
    read.block_size = static_cast<int32_t>(text.size()) + 1;
    read.column_names = names;
    auto parse = arrow::csv::ParseOptions::Defaults();
    parse.delimiter = kSeparator;
    parse.newlines_in_values = true;
    parse.ignore_empty_lines = false;
    auto convert = arrow::csv::ConvertOptions::Defaults();
    convert.include_columns = wanted;
    for (const std::string& name : wanted) convert.column_types[name] = arrow::binary();

    const auto batch = [&]() -> arrow::Result<std::shared_ptr<arrow::RecordBatch>> {
      auto input =
          std::make_shared<arrow::io::BufferReader>(arrow::Buffer::FromString(std::move(text)));
      ARROW_ASSIGN_OR_RAISE(const auto reader,
                            arrow::csv::TableReader::Make(arrow::io::default_io_context(), input,
                                                          read, parse, convert));
      ARROW_ASSIGN_OR_RAISE(const auto table, reader->Read());
      return table->CombineChunksToBatch();
    }();
    if (batch.ok() && (*batch)->num_rows() == lines.size()) return *batch;
    return BadInput(
        lines_.Place(lines.front()), ": between here and line ", lines.back(),
        ", a control character or a lone carriage return breaks a row; remove or quote ", "it. ",
        batch.status().message());
  }

  LineReader lines_;
  const std::vector<std::string> wanted_;
  std::string delimiter_;
  std::vector<std::string> names_;
  const bool has_header_;
  bool has_rows_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowSource>> OpenCsv(LineReader lines, const ReadOptions& options) {
  auto source = std::make_unique<CsvSource>(std::move(lines), options);
  GM_RETURN_IF_ERROR(source->Start());
  return source;
}

}  // namespace gradmesh::data
