// Staged rows are the files in which the Python client and gradmesh-prepare exchange data.
//
// Such a file is an Arrow stream, followed by another wherever the types of the cells change.
// Beside the user's columns, a batch has each row's line, and the fault of each bad row. Its
// metadata says how the original file is written. The client's side is in staging/rows_file.py.

#ifndef GRADMESH_WORKER_DATA_FORMATS_STAGED_ROWS_H_
#define GRADMESH_WORKER_DATA_FORMATS_STAGED_ROWS_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "arrow/io/type_fwd.h"
#include "arrow/ipc/type_fwd.h"
#include "arrow/type_fwd.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Writes blocks of rows as such a file. OpenStagedRows in formats.h reads it.
class StagedRowsWriter {
 public:
  // `path` is opened on the local file system.
  explicit StagedRowsWriter(std::string path) : path_(std::move(path)) {}

  absl::Status Add(RowBlock& block);
  // Closes the file. If no block was added, the stream has the file's columns and no rows.
  absl::Status Finish(const FileFacts& file);

 private:
  arrow::Status Write(RowBlock& block);

  const std::string path_;
  std::shared_ptr<arrow::io::FileOutputStream> file_;
  std::shared_ptr<arrow::Schema> schema_;
  std::shared_ptr<arrow::ipc::RecordBatchWriter> stream_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_STAGED_ROWS_H_
