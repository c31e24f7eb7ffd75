// Arrow parses each block with the types seen so far. Where they do not fit, a slower pass over the
// block widens them, or finds the line that is at fault, which Arrow does not name.

#include <map>
#include <set>

#include "absl/strings/str_split.h"
#include "arrow/buffer.h"
#include "arrow/io/memory.h"
#include "arrow/json/options.h"
#include "arrow/json/reader.h"
#include "arrow/record_batch.h"
#include "arrow/table.h"
#include "arrow/type.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {
namespace {

using nlohmann::json;
using Type = std::shared_ptr<arrow::DataType>;

constexpr int kDeepestNesting = 16;

std::string_view KindOf(const arrow::DataType& type) {
  switch (type.id()) {
    case arrow::Type::BOOL:
      return "true or false";
    case arrow::Type::STRING:
      return "text";
    case arrow::Type::LIST:
      return "a list";
    case arrow::Type::STRUCT:
      return "an object";
    default:
      return "a number";
  }
}

// The narrowest type that holds both the values of `type` and `value`.
absl::StatusOr<Type> Widen(const Type& type, const json& value) {
  const arrow::Type::type id = type->id();
  const auto is = [&](arrow::Type::type wanted) { return id == arrow::Type::NA || id == wanted; };
  if (value.is_null()) return type;
  if (value.is_boolean() && is(arrow::Type::BOOL)) return arrow::boolean();
  if (value.is_string() && is(arrow::Type::STRING)) return arrow::utf8();
  if (value.is_number() && (is(arrow::Type::INT64) || id == arrow::Type::DOUBLE)) {
    const bool fits =
        value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX : value.is_number_integer();
    return fits && is(arrow::Type::INT64) ? arrow::int64() : arrow::float64();
  }
  if (value.is_array() && is(arrow::Type::LIST)) {
    Type item_type = id == arrow::Type::NA ? type : type->field(0)->type();
    for (const json& item : value) {
      GM_ASSIGN_OR_RETURN(item_type, Widen(item_type, item));
    }
    return arrow::list(item_type);
  }
  if (value.is_object() && is(arrow::Type::STRUCT)) {
    std::map<std::string, Type> members;
    for (const auto& field : type->fields()) members[field->name()] = field->type();
    for (const auto& [key, item] : value.items()) {
      Type& member = members.try_emplace(key, arrow::null()).first->second;
      GM_ASSIGN_OR_RETURN(member, Widen(member, item));
    }
    arrow::FieldVector fields;
    for (const auto& [key, member] : members) fields.push_back(arrow::field(key, member));
    return arrow::struct_(fields);
  }
  return BadInput("found ", Printable(value.dump().substr(0, 60)), ", but earlier values here are ",
                  "each ", KindOf(*type));
}

absl::StatusOr<json> ParseLine(std::string_view line) {
  std::set<std::string> keys;
  absl::Status status;
  const auto watch = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth > kDeepestNesting) {
      status.Update(BadInput("this is nested deeper than the limit of ", kDeepestNesting));
    } else if (depth == 1 && event == json::parse_event_t::key && !keys.insert(parsed).second) {
      status.Update(BadInput("the key ", Quoted(parsed.get<std::string>()), " comes twice"));
    }
    return status.ok();
  };
  json row = json::parse(line, watch, /*allow_exceptions=*/false);
  GM_RETURN_IF_ERROR(status);
  if (row.is_object()) return row;
  return BadInput("found ", Quoted(line), ", but each line must be one valid JSON object");
}

class JsonLinesSource final : public RowSource {
 public:
  JsonLinesSource(LineReader lines, const ReadOptions& options) : lines_(std::move(lines)) {
    for (const std::string& name : options.wanted_columns) {
      fields_.push_back(arrow::field(name, arrow::null()));
    }
  }

  absl::StatusOr<std::optional<RowBlock>> Next() override {
    RowBlock block = {.path = lines_.path()};
    std::string text;
    while (text.size() < kBlockBytes) {
      GM_ASSIGN_OR_RETURN(const std::optional<std::string_view> line, lines_.NextFilled());
      if (!line) break;
      absl::StrAppend(&text, *line, "\n");
      block.lines.push_back(lines_.line());
    }
    if (block.lines.empty()) return std::nullopt;

    arrow::Result<std::shared_ptr<arrow::RecordBatch>> batch;
    if (has_types_) batch = Parse(text);
    if (!batch.ok() || (*batch)->num_rows() != block.lines.size()) {
      GM_RETURN_IF_ERROR(LearnTypes(text, block.lines));
      batch = Parse(text);
    }
    if (!batch.ok()) {
      return BadInput(lines_.Place(block.lines[0]), ": from here on: ", batch.status().message());
    }
    block.columns = *batch;
    return block;
  }

 private:
  arrow::Result<std::shared_ptr<arrow::RecordBatch>> Parse(std::string_view text) const {
    auto read = arrow::json::ReadOptions::Defaults();
    read.use_threads = false;
    read.block_size = static_cast<int32_t>(text.size()) + 1;
    auto parse = arrow::json::ParseOptions::Defaults();
    parse.explicit_schema = arrow::schema(fields_);
    parse.unexpected_field_behavior = arrow::json::UnexpectedFieldBehavior::Ignore;
    auto input = std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(text));
    ARROW_ASSIGN_OR_RAISE(const auto reader, arrow::json::TableReader::Make(
                                                 arrow::default_memory_pool(), input, read, parse));
    ARROW_ASSIGN_OR_RAISE(const auto table, reader->Read());
    return table->CombineChunksToBatch();
  }

  absl::Status LearnTypes(std::string_view text, const std::vector<int64_t>& lines) {
    std::set<std::string> keys;
    size_t row_number = 0;
    for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
      const std::string place = lines_.Place(lines[row_number++]);
      const absl::StatusOr<json> row = ParseLine(line);
      GM_RETURN_IF_ERROR(Annotate(place, row.status()));
      for (const auto& [key, value] : row->items()) keys.insert(key);
      for (auto& field : fields_) {
        if (!row->contains(field->name())) continue;
        const absl::StatusOr<Type> type = Widen(field->type(), row->at(field->name()));
        if (!type.ok()) return Annotate(place + ": column " + Quoted(field->name()), type.status());
        field = field->WithType(*type);
      }
    }
    for (const auto& field : fields_) {
      if (!has_types_ && !keys.contains(field->name())) {
        return MissingColumn(lines_.Place(lines[0]), field->name(), {keys.begin(), keys.end()});
      }
    }
    has_types_ = true;
    return absl::OkStatus();
  }

  LineReader lines_;
  arrow::FieldVector fields_;
  bool has_types_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowSource>> OpenJsonLines(LineReader lines,
                                                         const ReadOptions& options) {
  return std::make_unique<JsonLinesSource>(std::move(lines), options);
}

}  // namespace gradmesh::data
