// The value type into which every data format is parsed.

#ifndef GRADMESH_WORKER_DATA_FORMATS_CELL_H_
#define GRADMESH_WORKER_DATA_FORMATS_CELL_H_

#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/status.h"

namespace gradmesh::data {

// Strips the white space around a text, including non-breaking and zero-width spaces.
std::string_view Trimmed(std::string_view text);

// One value of a file: missing, a scalar, a list, an object, or an image or sound file. A cell is a
// cheap view that owns nothing; its text and items live in the RowBlock or in the parser's buffer.
class Cell {
 public:
  enum class Kind : uint8_t { kMissing, kText, kInteger, kReal, kFlag, kList, kObject, kMedia };

  Cell() = default;
  // Trims the text. Blank text gives a missing cell.
  static Cell Text(std::string_view text) {
    const auto is_plain = [](char letter) { return static_cast<signed char>(letter) > ' '; };
    if (!text.empty() && !(is_plain(text.front()) && is_plain(text.back()))) text = Trimmed(text);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
    return text.empty() ? Cell() : Cell(Kind::kText, text.size(), {.text = text.data()});
  }
  static Cell Media(std::string_view file) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
    return {Kind::kMedia, file.size(), {.text = file.data()}};
  }
  static Cell Integer(int64_t value) { return {Kind::kInteger, 0, {.integer = value}}; }
  static Cell Real(double value) { return {Kind::kReal, 0, {.real = value}}; }
  static Cell Flag(bool value) { return {Kind::kFlag, 0, {.integer = value ? 1 : 0}}; }
  static Cell List(std::span<const Cell> items) {
    return {Kind::kList, items.size(), {.items = items.data()}};
  }
  // In `members`, each name is followed by its value.
  static Cell Object(std::span<const Cell> members) {
    return {Kind::kObject, members.size(), {.items = members.data()}};
  }

  Kind kind() const { return kind_; }
  bool is_missing() const { return kind_ == Kind::kMissing; }
  bool is_text() const { return kind_ == Kind::kText; }
  bool is_list() const { return kind_ == Kind::kList; }

  // Returns an empty view unless the cell is text.
  std::string_view text() const {
    return is_text() ? std::string_view(value_.text, size_) : std::string_view();
  }
  // Returns an empty view unless the cell is an image or sound file.
  std::string_view media() const {
    return kind_ == Kind::kMedia ? std::string_view(value_.text, size_) : std::string_view();
  }
  // This is valid for an integer, and for a flag, which gives 0 or 1.
  int64_t integer() const { return value_.integer; }
  double real() const { return value_.real; }
  // This is valid for a list or an object.
  std::span<const Cell> items() const { return {value_.items, size_}; }
  // Returns a missing cell unless this is an object with such a member.
  Cell Member(std::string_view name) const;

  // Returns an error that says what was found and what was expected. The caller adds the place.
  absl::Status Unexpected(std::string_view expected) const;

 private:
  union Value {
    int64_t integer;
    double real;
    const char* text;
    const Cell* items;
  };

  Cell(Kind kind, size_t size, Value value)
      : kind_(kind), size_(static_cast<uint32_t>(size)), value_(value) {}

  Kind kind_ = Kind::kMissing;
  uint32_t size_ = 0;
  Value value_ = {};
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CELL_H_
