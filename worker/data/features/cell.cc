#include "worker/data/features/cell.h"

#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "arrow/array/array_binary.h"
#include "arrow/array/array_nested.h"
#include "arrow/array/array_primitive.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::data {
namespace {

std::optional<double> ParseNumber(std::string_view text) {
  double number = 0;
  if (!absl::StartsWithIgnoreCase(text, "0x") && absl::SimpleAtod(text, &number)) return number;
  if (absl::EqualsIgnoreCase(text, "true")) return 1;
  if (absl::EqualsIgnoreCase(text, "false")) return 0;
  return std::nullopt;
}

std::optional<double> StoredNumber(const arrow::Array& array, int64_t index) {
  if (array.IsNull(index)) return std::nullopt;
  switch (array.type_id()) {
    case arrow::Type::DOUBLE:
      return static_cast<const arrow::DoubleArray&>(array).Value(index);
    case arrow::Type::INT64:
      return static_cast<double>(static_cast<const arrow::Int64Array&>(array).Value(index));
    case arrow::Type::BOOL:
      return static_cast<const arrow::BooleanArray&>(array).Value(index);
    default:
      return std::nullopt;
  }
}

// Up to here, a double holds every whole number.
constexpr double kExactIntegers = 0x1p53;

}  // namespace

absl::StatusOr<double> Cell::Number() const {
  const std::optional<std::string_view> text = AsText();
  const std::optional<double> number = text ? ParseNumber(*text) : StoredNumber(*array_, index_);
  if (!number) return Unexpected("a number, such as 1234.5");
  if (std::abs(*number) <= std::numeric_limits<float>::max()) return *number;
  return Unexpected("a finite number of at most 3.4e38");
}

absl::StatusOr<int64_t> Cell::Integer() const {
  const std::optional<std::string_view> text = AsText();
  if (int32_t small = 0; text && absl::SimpleAtoi(*text, &small)) return small;
  const std::optional<double> number = text ? ParseNumber(*text) : StoredNumber(*array_, index_);
  if (number && *number == std::trunc(*number) && std::abs(*number) < kExactIntegers) {
    return static_cast<int64_t>(*number);
  }
  return Unexpected("a whole number below 2^53; other values can be a category feature");
}

absl::StatusOr<std::string_view> Cell::Text(std::string& scratch) const {
  if (array_->IsNull(index_)) return std::string_view();
  if (const std::optional<std::string_view> text = AsText()) return *text;
  const std::optional<double> number = StoredNumber(*array_, index_);
  if (!number) return Unexpected("text or a number");
  if (array_->type_id() == arrow::Type::INT64) {
    scratch = absl::StrCat(static_cast<const arrow::Int64Array&>(*array_).Value(index_));
  } else if (array_->type_id() == arrow::Type::BOOL) {
    scratch = *number != 0 ? "true" : "false";
  } else if (std::abs(*number) < kExactIntegers) {
    scratch = FormatNumber(*number);
  } else {
    return Unexpected("a number that can be told from its neighbours; write it as text");
  }
  return scratch;
}

std::optional<Cell::List> Cell::AsList() const {
  if (array_->type_id() != arrow::Type::LIST || array_->IsNull(index_)) return std::nullopt;
  const auto& lists = static_cast<const arrow::ListArray&>(*array_);
  return List{lists.values().get(), lists.value_offset(index_), lists.value_length(index_)};
}

std::optional<Cell> Cell::Member(const std::string& name) const {
  if (array_->type_id() != arrow::Type::STRUCT || array_->IsNull(index_)) return std::nullopt;
  const auto& objects = static_cast<const arrow::StructArray&>(*array_);
  const int field = objects.struct_type()->GetFieldIndex(name);
  if (field < 0 || objects.field(field)->IsNull(index_)) return std::nullopt;
  return Cell(*objects.field(field), index_);
}

absl::Status Cell::Unexpected(std::string_view expected) const {
  std::string found = "an object";
  if (array_->IsNull(index_) || AsText() == "") {
    found = "no value";
  } else if (const std::optional<std::string_view> text = AsText()) {
    found = Quoted(*text);
  } else if (const std::optional<double> number = StoredNumber(*array_, index_)) {
    found = FormatNumber(*number);
  } else if (const std::optional<List> list = AsList()) {
    found = absl::StrCat("a list of ", list->size);
  }
  return BadInput("found ", found, ", but expected ", expected);
}

std::optional<std::string_view> Cell::AsText() const {
  const arrow::Type::type type = array_->type_id();
  if ((type != arrow::Type::BINARY && type != arrow::Type::STRING) || array_->IsNull(index_)) {
    return std::nullopt;
  }
  return absl::StripAsciiWhitespace(
      static_cast<const arrow::BinaryArray&>(*array_).GetView(index_));
}

}  // namespace gradmesh::data
