#include <algorithm>
#include <numeric>

#include "arrow/array.h"
#include "arrow/record_batch.h"
#include "arrow/scalar.h"
#include "arrow/util/float16.h"
#include "parquet/arrow/reader.h"
#include "parquet/exception.h"
#include "parquet/file_reader.h"
#include "parquet/properties.h"
#include "worker/data/formats/arrow_file.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kValuesInBlock = 1 << 16;

Cell CellAt(const arrow::Array& array, int64_t index, RowBlock& block);

template <typename Array>
auto ValueAt(const arrow::Array& array, int64_t index) {
  return static_cast<const Array&>(array).GetView(index);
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
    case arrow::Type::BINARY:
      return Cell::Text(ValueAt<arrow::BinaryArray>(array, index));
    case arrow::Type::LARGE_STRING:
    case arrow::Type::LARGE_BINARY:
      return Cell::Text(ValueAt<arrow::LargeBinaryArray>(array, index));
    case arrow::Type::STRING_VIEW:
    case arrow::Type::BINARY_VIEW:
      return Cell::Text(ValueAt<arrow::BinaryViewArray>(array, index));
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
    default: {
      // Times, decimals and integers that may be too large.
      const auto scalar = array.GetScalar(index);
      return scalar.ok() ? Cell::Text(block.Keep((*scalar)->ToString())) : Cell();
    }
  }
}

int DepthOf(const arrow::DataType& type) {
  int below = 0;
  for (const auto& field : type.fields()) below = std::max(below, DepthOf(*field->type()));
  return 1 + below;
}

class ParquetSource final : public RowSource {
 public:
  absl::Status Start(std::unique_ptr<File> file, const std::string& path,
                     const ReadOptions& options) {
    facts_ = {.path = path, .has_lines = false};
    std::shared_ptr<arrow::Schema> schema;
    GM_RETURN_IF_ERROR(Try([&] {
      // So that a page is in memory at a time, and not a group of rows.
      parquet::ReaderProperties pages;
      pages.enable_buffered_stream();
      pages.set_page_checksum_verification(true);
      parquet::ArrowReaderProperties arrays;
      arrays.set_pre_buffer(false);
      parquet::arrow::FileReaderBuilder builder;
      ARROW_RETURN_NOT_OK(builder.Open(std::make_shared<ArrowFile>(std::move(file)), pages));
      ARROW_ASSIGN_OR_RAISE(reader_, builder.properties(arrays)->Build());
      return reader_->GetSchema(&schema);
    }));
    const absl::StatusOr<std::vector<int>> fields =
        FindColumns(options, schema->field_names(), facts_);
    GM_RETURN_IF_ERROR(Annotate(path, fields.status()));
    for (const int field : *fields) {
      if (DepthOf(*schema->field(field)->type()) > kDeepestNesting) {
        return BadInput(path, ": the column ", Quoted(schema->field(field)->name()),
                        " is nested deeper than the limit of ", kDeepestNesting);
      }
    }
    return Try([&] { return StartBatches(*fields); });
  }

  absl::StatusOr<Parser> Next() override {
    std::shared_ptr<arrow::RecordBatch> batch;
    GM_RETURN_IF_ERROR(Try([&] { return batches_->ReadNext(&batch); }));
    if (batch == nullptr) return nullptr;
    const int64_t before = std::exchange(rows_read_, rows_read_ + batch->num_rows());
    return [this, batch, before](RowBlock& block) {
      GM_RETURN_IF_ERROR(Try([&] { return batch->Validate(); }));
      const arrow::ArrayVector& arrays = batch->columns();
      for (int64_t row = 0; row < batch->num_rows(); ++row) {
        const std::span<Cell> cells = block.AddRow(before + row + 1);
        for (size_t i = 0; i < cells.size(); ++i) cells[i] = CellAt(*arrays[i], row, block);
      }
      return absl::OkStatus();
    };
  }

  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(rows_);
  }

 private:
  absl::Status Try(absl::FunctionRef<arrow::Status()> call) const {
    arrow::Status status;
    try {
      status = call();
    } catch (const parquet::ParquetException& error) {
      status = arrow::Status::Invalid(error.what());
    }
    if (status.ok()) return absl::OkStatus();
    return BadInput(facts_.path, ": cannot read this as Parquet: ", Printable(status.message()));
  }

  // The arrays of a batch come in the order in which their leaves are named.
  arrow::Status StartBatches(const std::vector<int>& fields) {
    const auto metadata = reader_->parquet_reader()->metadata();
    const parquet::SchemaDescriptor& schema = *metadata->schema();
    std::vector<std::vector<int>> leaves_of(schema.group_node()->field_count());
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      leaves_of.at(schema.group_node()->FieldIndex(*schema.GetColumnRoot(leaf))).push_back(leaf);
    }
    std::vector<int> leaves;
    for (const int field : fields) {
      leaves.insert(leaves.end(), leaves_of[field].begin(), leaves_of[field].end());
    }
    std::vector<int> groups(metadata->num_row_groups());
    std::iota(groups.begin(), groups.end(), 0);
    double values = 1;
    for (const int group : groups) {
      for (const int leaf : leaves) {
        const auto chunk = metadata->RowGroup(group)->ColumnChunk(leaf);
        // Long text weighs as much as several values.
        values += static_cast<double>(
            std::max<int64_t>({0, chunk->num_values(), chunk->total_uncompressed_size() / 16}));
      }
    }
    rows_ = std::max<int64_t>(1, metadata->num_rows());
    reader_->set_batch_size(static_cast<int64_t>(std::clamp<double>(
        kValuesInBlock / values * static_cast<double>(rows_), 1, kValuesInBlock)));
    return reader_->GetRecordBatchReader(groups, leaves).Value(&batches_);
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int64_t rows_ = 1;
  int64_t rows_read_ = 0;
};

}  // namespace

OpenedSource OpenParquet(std::unique_ptr<File> file, const std::string& path,
                         const ReadOptions& options) {
  auto source = std::make_unique<ParquetSource>();
  GM_RETURN_IF_ERROR(source->Start(std::move(file), path, options));
  return source;
}

}  // namespace gradmesh::data
