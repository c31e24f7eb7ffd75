#include <algorithm>
#include <numeric>

#include "arrow/array.h"
#include "arrow/record_batch.h"
#include "parquet/arrow/reader.h"
#include "parquet/exception.h"
#include "parquet/file_reader.h"
#include "parquet/properties.h"
#include "worker/data/formats/arrow_cells.h"
#include "worker/data/formats/arrow_file.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kValuesInBlock = 1 << 16;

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
      // Buffered reading keeps one page in memory at a time, instead of a whole row group.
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
        if (std::ranges::all_of(cells, &Cell::is_missing)) block.MarkEmpty(row);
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
        // Long text counts as several values.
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
