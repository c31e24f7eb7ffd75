#include "worker/data/formats/npy.h"

#include <algorithm>
#include <bit>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "re2/re2.h"
#include "unicode/unistr.h"

namespace gradmesh::data {
namespace {

// Elements are limited too, because each takes more memory as a cell than in the file.
constexpr int64_t kMostRowElements = kLongestRow / 4;

uint64_t BitsOf(std::string_view bytes, bool is_big_endian) {
  uint64_t bits = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    bits = bits << 8 | static_cast<uint8_t>(bytes[is_big_endian ? i : bytes.size() - 1 - i]);
  }
  return bits;
}

Cell TextOf(const NpyArray& array, std::string_view bytes, RowBlock& block) {
  if (array.kind == 'S') return Cell::Text(bytes.substr(0, bytes.find_last_not_of('\0') + 1));
  icu::UnicodeString text;
  for (; !bytes.empty(); bytes.remove_prefix(4)) {
    const auto character = static_cast<UChar32>(BitsOf(bytes.substr(0, 4), array.is_big_endian));
    if (character != 0) text.append(character);
  }
  std::string utf8;
  return Cell::Text(block.Keep(text.toUTF8String(utf8)));
}

Cell ElementOf(const NpyArray& array, std::string_view bytes, RowBlock& block) {
  if (array.kind == 'S' || array.kind == 'U') return TextOf(array, bytes, block);
  const uint64_t bits = BitsOf(bytes, array.is_big_endian);
  const auto spare = static_cast<int>(64 - 8 * bytes.size());
  switch (array.kind) {
    case 'b':
      return Cell::Flag(bits != 0);
    case 'i':
      return Cell::Integer(static_cast<int64_t>(bits << spare) >> spare);
    case 'u':
      return bits <= INT64_MAX ? Cell::Integer(static_cast<int64_t>(bits))
                               : Cell::Text(block.Keep(absl::StrCat(bits)));
    default:
      if (bytes.size() == 8) return Cell::Real(std::bit_cast<double>(bits));
      if (bytes.size() == 4) return Cell::Real(std::bit_cast<float>(static_cast<uint32_t>(bits)));
      return Cell::Real(static_cast<double>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits))));
  }
}

// Builds the nested lists of a row from `dimension` on. `stride` is that of the dimension before.
Cell PartAt(const NpyArray& array, std::string_view bytes, int64_t element, size_t dimension,
            int64_t stride, RowBlock& block) {
  if (dimension == array.row_shape.size()) {
    return ElementOf(array, bytes.substr(element * array.element_bytes, array.element_bytes),
                     block);
  }
  const int64_t size = array.row_shape[dimension];
  const int64_t step = array.is_by_columns ? stride : stride / size;
  std::vector<Cell> items(size);
  for (int64_t i = 0; i < size; ++i) {
    items[i] = PartAt(array, bytes, element + i * step, dimension + 1,
                      array.is_by_columns ? step * size : step, block);
  }
  return Cell::List(block.Keep<Cell>(items));
}

}  // namespace

absl::StatusOr<NpyArray> NpyArray::Parse(std::string_view header) {
  static const LazyRE2 type_form = {R"('descr':\s*'([<>|=])([biufSU])(\d{1,7})')"};
  static const LazyRE2 shape_form = {R"('shape':\s*\(([\d, ]*)\))"};
  NpyArray array;
  char order = '<';
  if (!RE2::PartialMatch(header, *type_form, &order, &array.kind, &array.element_bytes)) {
    return BadInput(absl::StrContains(header, "'|O'")
                        ? "it holds pickled objects, which are never read"
                        : "its type is not supported",
                    "; save numbers or text of one shape, or use Parquet");
  }
  const bool is_text = array.kind == 'S' || array.kind == 'U';
  if (array.kind == 'U') array.element_bytes *= 4;
  if (array.element_bytes < (array.kind == 'f' ? 2 : 1) ||
      (!is_text &&
       (array.element_bytes > 8 || !std::has_single_bit<uint64_t>(array.element_bytes)))) {
    return BadInput("elements of ", Counted(array.element_bytes, "byte"), " are not supported");
  }
  array.is_big_endian = order == '>';
  array.is_by_columns = absl::StrContains(header, "'fortran_order': True");

  std::string_view sizes;
  RE2::PartialMatch(header, *shape_form, &sizes);
  std::vector<int64_t> shape;
  for (const std::string_view size : absl::StrSplit(sizes, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) return BadInput("its shape is damaged");
  }
  if (shape.empty()) return BadInput("it has no dimension for rows");
  array.rows = shape[0];
  array.row_shape = {shape.begin() + 1, shape.end()};
  for (const int64_t size : array.row_shape) {
    if (size == 0 || size > kMostRowElements / array.row_elements ||
        array.row_elements * size * array.element_bytes > kLongestRow ||
        std::ssize(shape) > kDeepestNesting) {
      return BadInput("it has the shape ", FormatShape(shape), ", but a row has 1 to ",
                      FormatCount(kMostRowElements), " elements in at most ",
                      FormatBytes(kLongestRow), ", and an array at most ", kDeepestNesting,
                      " dimensions");
    }
    array.row_elements *= size;
  }
  array.is_by_columns &= array.row_elements > 1;
  return array;
}

Cell NpyArray::RowAt(std::string_view bytes, int64_t count, int64_t row, RowBlock& block) const {
  return is_by_columns ? PartAt(*this, bytes, row, 0, count, block)
                       : PartAt(*this, bytes, row * row_elements, 0, row_elements, block);
}

}  // namespace gradmesh::data
