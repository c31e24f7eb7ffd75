#include "worker/data/formats/staged_rows.h"

#include "absl/strings/strip.h"
#include "arrow/array.h"
#include "arrow/io/file.h"
#include "arrow/ipc/reader.h"
#include "arrow/ipc/writer.h"
#include "arrow/record_batch.h"
#include "arrow/type.h"
#include "arrow/util/key_value_metadata.h"
#include "worker/data/formats/arrow_cells.h"
#include "worker/data/formats/arrow_file.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

constexpr char kLineColumn[] = "gradmesh.line";
constexpr char kFaultColumn[] = "gradmesh.fault";

std::shared_ptr<arrow::KeyValueMetadata> MetadataOf(const FileFacts& file) {
  return arrow::key_value_metadata(
      {"has_lines", "decimal", "thousands", "is_assumed", "shown_mark", "first_index"},
      {file.has_lines ? "1" : "0", std::string(1, file.marks.decimal), file.marks.thousands,
       file.marks.is_assumed ? "1" : "0", file.shown_mark, absl::StrCat(file.first_index)});
}

// Rows that come from the client's memory have no metadata.
void ApplyMetadata(const arrow::KeyValueMetadata& metadata, FileFacts& file) {
  const auto value = [&](const char* key) { return metadata.Get(key).ValueOr(""); };
  if (!metadata.Contains("has_lines")) return;
  file.has_lines = value("has_lines") == "1";
  file.marks = {value("decimal") == "," ? ',' : '.', value("thousands"),
                value("is_assumed") == "1"};
  file.shown_mark = value("shown_mark") == "," ? "," : value("shown_mark") == "." ? "." : "";
  file.first_index = value("first_index") == "1" ? 1 : 0;
}

class StagedRowsSource final : public RowSource {
 public:
  absl::Status Start(std::unique_ptr<File> file, const std::string& path,
                     const ReadOptions& options) {
    facts_ = {.path = path, .has_lines = false, .marks = StatedMarks(options.spec)};
    file_ = std::make_shared<ArrowFile>(std::move(file));
    GM_RETURN_IF_ERROR(Explained(arrow::ipc::RecordBatchStreamReader::Open(file_).Value(&stream_)));
    const arrow::Schema& schema = *stream_->schema();
    names_ = schema.field_names();
    if (names_.size() < 2 || names_[0] != kLineColumn || names_[1] != kFaultColumn) {
      return BadInput(path, ": this is an Arrow stream; save it as Parquet");
    }
    if (schema.metadata() != nullptr) ApplyMetadata(*schema.metadata(), facts_);
    const absl::StatusOr<std::vector<int>> positions =
        FindColumns(options, {names_.begin() + 2, names_.end()}, facts_);
    GM_RETURN_IF_ERROR(Annotate(path, positions.status()));
    positions_ = *positions;
    for (size_t i = 0; i < positions_.size(); ++i) {
      const auto& metadata = schema.field(2 + positions_[i])->metadata();
      if (metadata != nullptr && metadata->Contains("tokens")) facts_.token_columns.insert(i);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Parser> Next() override {
    std::shared_ptr<arrow::RecordBatch> batch;
    GM_RETURN_IF_ERROR(Explained(NextBatch().Value(&batch)));
    if (batch == nullptr) return nullptr;
    return [this, batch](RowBlock& block) {
      GM_RETURN_IF_ERROR(Explained(batch->ValidateFull()));
      const arrow::ArrayVector& arrays = batch->columns();
      for (int64_t row = 0; row < batch->num_rows(); ++row) {
        const Cell line = CellAt(*arrays[0], row, block);
        if (line.kind() != Cell::Kind::kInteger) {
          return Explained(arrow::Status::Invalid("a row has no line"));
        }
        const std::span<Cell> cells = block.AddRow(line.integer());
        if (const Cell fault = CellAt(*arrays[1], row, block); fault.is_text()) {
          block.Reject(row, BadInput(Printable(fault.text())));
        }
        for (size_t i = 0; i < cells.size(); ++i) {
          cells[i] = CellAt(*arrays[2 + positions_[i]], row, block);
        }
      }
      return absl::OkStatus();
    };
  }

  double share_read() const override { return file_->share_read(); }

 private:
  absl::Status Explained(const arrow::Status& status) const {
    if (status.ok()) return absl::OkStatus();
    return BadInput(facts_.path, ": cannot read this as Arrow: ", Printable(status.message()));
  }

  // Returns null at the end of the file.
  arrow::Result<std::shared_ptr<arrow::RecordBatch>> NextBatch() {
    while (true) {
      ARROW_ASSIGN_OR_RAISE(auto batch, stream_->Next());
      if (batch != nullptr || *file_->Tell() == *file_->GetSize()) return batch;
      ARROW_ASSIGN_OR_RAISE(stream_, arrow::ipc::RecordBatchStreamReader::Open(file_));
      if (stream_->schema()->field_names() != names_) {
        return arrow::Status::Invalid("its columns change");
      }
    }
  }

  std::shared_ptr<ArrowFile> file_;
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> stream_;
  std::vector<std::string> names_;
  std::vector<int> positions_;
};

absl::Status WriteFailure(const arrow::Status& status) {
  return status.ok() ? absl::OkStatus() : absl::UnavailableError(status.message());
}

}  // namespace

OpenedSource OpenStagedRows(std::unique_ptr<File> file, const std::string& path,
                            const ReadOptions& options) {
  auto source = std::make_unique<StagedRowsSource>();
  GM_RETURN_IF_ERROR(source->Start(std::move(file), path, options));
  return source;
}

absl::Status StagedRowsWriter::Add(RowBlock& block) { return WriteFailure(Write(block)); }

absl::Status StagedRowsWriter::Finish(const FileFacts& file) {
  if (stream_ == nullptr) {
    RowBlock empty(file);
    GM_RETURN_IF_ERROR(Add(empty));
  }
  GM_RETURN_IF_ERROR(WriteFailure(stream_->Close()));
  return WriteFailure(file_->Close());
}

arrow::Status StagedRowsWriter::Write(RowBlock& block) {
  const FileFacts& facts = block.file();
  arrow::FieldVector fields;
  arrow::ArrayVector arrays;
  const auto add = [&](const std::string& name, absl::FunctionRef<Cell(int64_t)> cell_of) {
    std::vector<Cell> cells(block.rows());
    for (int64_t row = 0; row < block.rows(); ++row) cells[row] = cell_of(row);
    ARROW_ASSIGN_OR_RAISE(arrays.emplace_back(), ArrayOf(cells));
    fields.push_back(arrow::field(name, arrays.back()->type()));
    return arrow::Status::OK();
  };
  ARROW_RETURN_NOT_OK(
      add(kLineColumn, [&](int64_t row) { return Cell::Integer(block.line(row)); }));
  // A fault is stored without its path, so that a file that has moved is staged as the same bytes.
  ARROW_RETURN_NOT_OK(add(kFaultColumn, [&](int64_t row) {
    const auto fault = block.faults().find(row);
    if (fault == block.faults().end()) return Cell();
    return Cell::Text(absl::StripPrefix(fault->second, facts.Place(block.line(row)) + ": "));
  }));
  for (size_t i = 0; i < facts.columns.size(); ++i) {
    ARROW_RETURN_NOT_OK(add(facts.columns[i], [&](int64_t row) { return block.cells(row)[i]; }));
  }

  const auto schema = arrow::schema(std::move(fields), MetadataOf(facts));
  if (stream_ == nullptr || !schema->Equals(*schema_)) {
    if (stream_ == nullptr) {
      ARROW_ASSIGN_OR_RAISE(file_, arrow::io::FileOutputStream::Open(path_));
    } else {
      ARROW_RETURN_NOT_OK(stream_->Close());
    }
    schema_ = schema;
    ARROW_ASSIGN_OR_RAISE(stream_, arrow::ipc::MakeStreamWriter(file_, schema_));
  }
  return stream_->WriteRecordBatch(*arrow::RecordBatch::Make(schema_, block.rows(), arrays));
}

}  // namespace gradmesh::data
