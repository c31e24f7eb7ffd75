#include "worker/data/formats/arrow_cells.h"

#include <map>
#include <set>

#include "arrow/array.h"
#include "arrow/array/builder_binary.h"
#include "arrow/array/builder_primitive.h"
#include "arrow/scalar.h"
#include "arrow/util/float16.h"
#include "common/job/media_files.h"

namespace gradmesh::data {
namespace {

using ArrayResult = arrow::Result<std::shared_ptr<arrow::Array>>;

template <typename Array>
auto ValueAt(const arrow::Array& array, int64_t index) {
  return static_cast<const Array&>(array).GetView(index);
}

// Some programs store text as binary values, so only an image or sound file is kept as it is.
Cell BinaryCell(std::string_view bytes) {
  const bool may_be_file = bytes.find('\0') != std::string_view::npos;
  return may_be_file && MediaFormatOf(bytes) ? Cell::Media(bytes) : Cell::Text(bytes);
}

template <typename Array>
Cell ListAt(const arrow::Array& array, int64_t index, RowBlock& block) {
  const auto& lists = static_cast<const Array&>(array);
  std::vector<Cell> items(lists.value_length(index));
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    items[i] = CellAt(*lists.values(), lists.value_offset(index) + i, block);
  }
  return Cell::List(block.Keep<Cell>(items));
}

Cell ObjectAt(const arrow::StructArray& objects, int64_t index, RowBlock& block) {
  std::vector<Cell> members;
  for (int i = 0; i < objects.num_fields(); ++i) {
    members.push_back(Cell::Text(objects.type()->field(i)->name()));
    members.push_back(CellAt(*objects.field(i), index, block));
  }
  return Cell::Object(block.Keep<Cell>(members));
}

template <typename Builder, typename Value>
ArrayResult ValuesArray(std::span<const Cell> cells, Value value) {
  Builder builder;
  for (const Cell& cell : cells) {
    ARROW_RETURN_NOT_OK(cell.is_missing() ? builder.AppendNull()
                                          : builder.Append(std::invoke(value, cell)));
  }
  return builder.Finish();
}

arrow::Result<std::shared_ptr<arrow::Buffer>> ValidityOf(std::span<const Cell> cells) {
  arrow::TypedBufferBuilder<bool> bits;
  for (const Cell& cell : cells) ARROW_RETURN_NOT_OK(bits.Append(!cell.is_missing()));
  return bits.Finish();
}

ArrayResult ListsArray(std::span<const Cell> cells) {
  std::vector<Cell> items;
  std::vector<int32_t> offsets = {0};
  for (const Cell& cell : cells) {
    if (cell.is_list()) items.insert(items.end(), cell.items().begin(), cell.items().end());
    offsets.push_back(static_cast<int32_t>(items.size()));
  }
  ARROW_ASSIGN_OR_RAISE(const auto values, ArrayOf(items));
  ARROW_ASSIGN_OR_RAISE(const auto validity, ValidityOf(cells));
  return std::make_shared<arrow::ListArray>(arrow::list(values->type()), std::ssize(cells),
                                            arrow::Buffer::FromVector(std::move(offsets)), values,
                                            validity);
}

ArrayResult ObjectsArray(std::span<const Cell> cells) {
  std::set<std::string_view> names;
  for (const Cell& cell : cells) {
    for (size_t i = 0; !cell.is_missing() && i < cell.items().size(); i += 2) {
      names.insert(cell.items()[i].text());
    }
  }
  arrow::FieldVector fields;
  arrow::ArrayVector children;
  for (const std::string_view name : names) {
    std::vector<Cell> members;
    for (const Cell& cell : cells) members.push_back(cell.Member(name));
    ARROW_ASSIGN_OR_RAISE(children.emplace_back(), ArrayOf(members));
    fields.push_back(arrow::field(std::string(name), children.back()->type()));
  }
  ARROW_ASSIGN_OR_RAISE(const auto validity, ValidityOf(cells));
  return std::make_shared<arrow::StructArray>(arrow::struct_(fields), std::ssize(cells), children,
                                              validity);
}

ArrayResult UnionArray(std::span<const Cell> cells) {
  std::map<Cell::Kind, std::vector<Cell>> by_kind;
  arrow::Int8Builder kinds;
  arrow::Int32Builder offsets;
  for (const Cell& cell : cells) {
    std::vector<Cell>& alike = by_kind[cell.kind()];
    ARROW_RETURN_NOT_OK(kinds.Append(static_cast<int8_t>(cell.kind())));
    ARROW_RETURN_NOT_OK(offsets.Append(static_cast<int32_t>(alike.size())));
    alike.push_back(cell);
  }
  arrow::ArrayVector children;
  std::vector<int8_t> codes;
  for (const auto& [kind, alike] : by_kind) {
    ARROW_ASSIGN_OR_RAISE(children.emplace_back(), ArrayOf(alike));
    codes.push_back(static_cast<int8_t>(kind));
  }
  ARROW_ASSIGN_OR_RAISE(const auto kind_array, kinds.Finish());
  ARROW_ASSIGN_OR_RAISE(const auto offset_array, offsets.Finish());
  return arrow::DenseUnionArray::Make(*kind_array, *offset_array, children, codes);
}

}  // namespace

Cell CellAt(const arrow::Array& array, int64_t index, RowBlock& block) {
  if (array.IsNull(index)) return {};
  switch (array.type_id()) {
    case arrow::Type::BOOL:
      return Cell::Flag(ValueAt<arrow::BooleanArray>(array, index));
    case arrow::Type::INT8:
      return Cell::Integer(ValueAt<arrow::Int8Array>(array, index));
    case arrow::Type::UINT8:
      return Cell::Integer(ValueAt<arrow::UInt8Array>(array, index));
    case arrow::Type::INT16:
      return Cell::Integer(ValueAt<arrow::Int16Array>(array, index));
    case arrow::Type::UINT16:
      return Cell::Integer(ValueAt<arrow::UInt16Array>(array, index));
    case arrow::Type::INT32:
      return Cell::Integer(ValueAt<arrow::Int32Array>(array, index));
    case arrow::Type::UINT32:
      return Cell::Integer(ValueAt<arrow::UInt32Array>(array, index));
    case arrow::Type::INT64:
      return Cell::Integer(ValueAt<arrow::Int64Array>(array, index));
    case arrow::Type::HALF_FLOAT:
      return Cell::Real(
          arrow::util::Float16::FromBits(ValueAt<arrow::HalfFloatArray>(array, index)).ToDouble());
    case arrow::Type::FLOAT:
      return Cell::Real(ValueAt<arrow::FloatArray>(array, index));
    case arrow::Type::DOUBLE:
      return Cell::Real(ValueAt<arrow::DoubleArray>(array, index));
    case arrow::Type::STRING:
      return Cell::Text(ValueAt<arrow::BinaryArray>(array, index));
    case arrow::Type::LARGE_STRING:
      return Cell::Text(ValueAt<arrow::LargeBinaryArray>(array, index));
    case arrow::Type::STRING_VIEW:
      return Cell::Text(ValueAt<arrow::BinaryViewArray>(array, index));
    case arrow::Type::BINARY:
      return BinaryCell(ValueAt<arrow::BinaryArray>(array, index));
    case arrow::Type::LARGE_BINARY:
      return BinaryCell(ValueAt<arrow::LargeBinaryArray>(array, index));
    case arrow::Type::BINARY_VIEW:
      return BinaryCell(ValueAt<arrow::BinaryViewArray>(array, index));
    case arrow::Type::LIST:
    case arrow::Type::MAP:
      return ListAt<arrow::ListArray>(array, index, block);
    case arrow::Type::LARGE_LIST:
      return ListAt<arrow::LargeListArray>(array, index, block);
    case arrow::Type::FIXED_SIZE_LIST:
      return ListAt<arrow::FixedSizeListArray>(array, index, block);
    case arrow::Type::STRUCT:
      return ObjectAt(static_cast<const arrow::StructArray&>(array), index, block);
    case arrow::Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return CellAt(*coded.dictionary(), coded.GetValueIndex(index), block);
    }
    case arrow::Type::DENSE_UNION: {
      const auto& mixed = static_cast<const arrow::DenseUnionArray&>(array);
      return CellAt(*mixed.field(mixed.child_id(index)), mixed.value_offset(index), block);
    }
    default: {
      // Times, decimals and integers that may be too large.
      const auto scalar = array.GetScalar(index);
      return scalar.ok() ? Cell::Text(block.Keep((*scalar)->ToString())) : Cell();
    }
  }
}

ArrayResult ArrayOf(std::span<const Cell> cells) {
  Cell::Kind kind = Cell::Kind::kMissing;
  for (const Cell& cell : cells) {
    if (cell.is_missing()) continue;
    if (kind != Cell::Kind::kMissing && kind != cell.kind()) return UnionArray(cells);
    kind = cell.kind();
  }
  switch (kind) {
    case Cell::Kind::kText:
      return std::ranges::all_of(cells, IsUtf8, &Cell::text)
                 ? ValuesArray<arrow::StringBuilder>(cells, &Cell::text)
                 : ValuesArray<arrow::BinaryBuilder>(cells, &Cell::text);
    case Cell::Kind::kInteger:
      return ValuesArray<arrow::Int64Builder>(cells, &Cell::integer);
    case Cell::Kind::kReal:
      return ValuesArray<arrow::DoubleBuilder>(cells, &Cell::real);
    case Cell::Kind::kFlag:
      return ValuesArray<arrow::BooleanBuilder>(
          cells, [](const Cell& flag) { return flag.integer() != 0; });
    case Cell::Kind::kList:
      return ListsArray(cells);
    case Cell::Kind::kObject:
      return ObjectsArray(cells);
    case Cell::Kind::kMedia:
      return ValuesArray<arrow::BinaryBuilder>(cells, &Cell::media);
    case Cell::Kind::kMissing:
      break;
  }
  return std::make_shared<arrow::NullArray>(std::ssize(cells));
}

}  // namespace gradmesh::data
