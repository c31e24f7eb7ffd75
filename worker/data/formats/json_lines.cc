#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "nlohmann/json.hpp"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

using nlohmann::json;

// Builds the cells of one line. Its lower-case methods are the SAX interface of nlohmann::json.
class CellBuilder {
 public:
  explicit CellBuilder(RowBlock& block) : block_(block) {}

  absl::StatusOr<Cell> Build(std::string_view line) {
    if (json::sax_parse(line, this) && stack_[0].kind() == Cell::Kind::kObject) return stack_[0];
    if (std::ssize(starts_) > kDeepestNesting) {
      return BadInput("this is nested deeper than the limit of ", kDeepestNesting);
    }
    return BadInput("found ", Quoted(line), ", but each line must be one valid JSON object");
  }

  bool null() { return Add({}); }
  bool boolean(bool value) { return Add(Cell::Flag(value)); }
  bool number_integer(int64_t value) { return Add(Cell::Integer(value)); }
  bool number_unsigned(uint64_t value) {
    return value <= INT64_MAX ? number_integer(static_cast<int64_t>(value))
                              : string(absl::StrCat(value));
  }
  // An integer beyond 64 bits is kept as text, so that a long id loses no digits.
  bool number_float(double value, const std::string& written) {
    return written.find_first_of(".eE") == std::string::npos ? string(written)
                                                             : Add(Cell::Real(value));
  }
  bool string(std::string_view text) { return Add(Cell::Text(block_.Keep(text))); }
  bool key(std::string_view text) { return string(text); }
  bool start_object(size_t) { return Open(); }
  bool start_array(size_t) { return Open(); }
  bool end_object() { return Add(Cell::Object(Close())); }
  bool end_array() { return Add(Cell::List(Close())); }
  static bool binary(const json::binary_t&) { return false; }
  static bool parse_error(size_t, const std::string&, const json::exception&) { return false; }

 private:
  bool Add(Cell cell) {
    stack_.push_back(cell);
    return true;
  }

  bool Open() {
    starts_.push_back(stack_.size());
    return std::ssize(starts_) <= kDeepestNesting;
  }

  std::span<const Cell> Close() {
    const std::span items = block_.Keep<Cell>(std::span(stack_).subspan(starts_.back()));
    stack_.resize(starts_.back());
    starts_.pop_back();
    return items;
  }

  RowBlock& block_;
  std::vector<Cell> stack_;
  std::vector<size_t> starts_;
};

// Python writes NaN, which JSON does not have.
std::string WithNullForNan(std::string_view line) {
  std::string mended;
  for (bool is_in_text = false; !line.empty();) {
    const bool is_nan = !is_in_text && line.starts_with("NaN");
    const std::string_view next = line.substr(0, is_nan ? 3 : line[0] == '\\' ? 2 : 1);
    is_in_text ^= next == "\"";
    mended += is_nan ? "null" : next;
    line.remove_prefix(next.size());
  }
  return mended;
}

absl::StatusOr<Cell> ParseObject(std::string_view line, RowBlock& block) {
  absl::StatusOr<Cell> object = CellBuilder(block).Build(line);
  if (object.ok() || !absl::StrContains(line, "NaN")) return object;
  const absl::StatusOr<Cell> mended = CellBuilder(block).Build(WithNullForNan(line));
  return mended.ok() ? mended : object;
}

class JsonLinesSource final : public LineSource {
 public:
  using LineSource::LineSource;

  // The columns are the keys of the first rows.
  absl::Status Start(const ReadOptions& options) {
    GM_ASSIGN_OR_RETURN(const std::string_view head, text_.Peek(kBlockBytes));
    if (Trimmed(head).starts_with('[')) {
      return BadInput(facts_.path, ": this is one JSON list, but JSON Lines has an object on each ",
                      "line; jq -c '.[]' converts it");
    }
    std::vector<std::string> keys;
    absl::Status first_fault;
    RowBlock scratch(facts_);
    ForEachLine(head, text_.line(), [&](std::string_view line, int64_t number) {
      const absl::StatusOr<Cell> object = ParseObject(line, scratch);
      if (!object.ok()) return first_fault.Update(Annotate(facts_.Place(number), object.status()));
      for (size_t i = 0; i < object->items().size() && keys.size() <= kMostColumns; i += 2) {
        const std::string_view key = object->items()[i].text();
        if (column_of_key_.try_emplace(key, -1).second) keys.emplace_back(key);
      }
    });
    if (Trimmed(head).empty()) keys = options.wanted;
    if (keys.empty()) GM_RETURN_IF_ERROR(first_fault);
    const absl::StatusOr<std::vector<int>> positions = FindColumns(options, keys, facts_);
    GM_RETURN_IF_ERROR(Annotate(facts_.path, positions.status()));
    for (int column = 0; column < std::ssize(*positions); ++column) {
      column_of_key_[keys[(*positions)[column]]] = column;
      column_of_loose_key_[LooseName(facts_.columns[column])] = column;
    }
    // Unwanted keys are forgotten, so that ReadLine tries them as other spellings of a wanted one.
    // Such a spelling would otherwise pass for a missing value.
    absl::erase_if(column_of_key_, [](const auto& entry) { return entry.second < 0; });
    // A number in quotes has a decimal point, unless the job or its model knows of commas.
    const bool knows_commas =
        facts_.marks.decimal == ',' || absl::StrContains(options.usual_marks, ',');
    return knows_commas ? FindDecimalMark(head, options) : absl::OkStatus();
  }

 private:
  absl::Status FindDecimalMark(std::string_view head, const ReadOptions& options) {
    RowBlock block(facts_);
    DecimalMarkFinder finder(options, facts_);
    ForEachLine(head, text_.line(), [&](std::string_view line, int64_t number) {
      ReadLine(line, number, block);
      const std::span<const Cell> cells = block.cells(block.rows() - 1);
      for (size_t i = 0; i < cells.size(); ++i) finder.Add(i, cells[i].text(), number);
    });
    return finder.Decide(/*delimiter=*/"", text_.is_exhausted());
  }

  void ReadLine(std::string_view line, int64_t number, RowBlock& block) const override {
    const std::span<Cell> cells = block.AddRow(number);
    const absl::StatusOr<Cell> object = ParseObject(line, block);
    if (!object.ok()) return block.Reject(block.rows() - 1, object.status());
    const std::span<const Cell> members = object->items();
    std::vector<bool> is_given(cells.size());
    bool is_empty = true;
    for (size_t i = 0; i < members.size(); i += 2) {
      is_empty &= members[i + 1].is_missing();
      const auto found = column_of_key_.find(members[i].text());
      if (found == column_of_key_.end()) continue;
      if (is_given[found->second]) {
        return block.Reject(block.rows() - 1,
                            BadInput("the key ", Quoted(members[i].text()), " comes twice"));
      }
      is_given[found->second] = true;
      cells[found->second] = members[i + 1];
    }
    if (is_empty) block.MarkEmpty(block.rows() - 1);
    if (std::ranges::count(is_given, false) == 0) return;
    for (size_t i = 0; i < members.size(); i += 2) {
      if (column_of_key_.contains(members[i].text())) continue;
      const auto found = column_of_loose_key_.find(LooseName(members[i].text()));
      if (found != column_of_loose_key_.end() && !is_given[found->second]) {
        cells[found->second] = members[i + 1];
      }
    }
  }

  absl::flat_hash_map<std::string, int> column_of_key_;
  absl::flat_hash_map<std::string, int> column_of_loose_key_;
};

}  // namespace

OpenedSource OpenJsonLines(TextStream text, const ReadOptions& options) {
  auto source = std::make_unique<JsonLinesSource>(std::move(text), options);
  GM_RETURN_IF_ERROR(source->Start(options));
  return source;
}

}  // namespace gradmesh::data
