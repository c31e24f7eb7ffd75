#ifndef GRADMESH_WORKER_DATA_FORMATS_STAGED_ROWS_H_
#define GRADMESH_WORKER_DATA_FORMATS_STAGED_ROWS_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "arrow/io/type_fwd.h"
#include "arrow/ipc/type_fwd.h"
#include "arrow/type_fwd.h"
#include "worker/data/formats/row_block.h"

// The Python client and the engine exchange rows as an Arrow stream, which is followed by another
// wherever the types of the cells change. Beside the user's columns, a batch has each row's line,
// and the fault of each bad row. Its metadata says how the file that the rows came from is written.
// The client's side is in staging/rows_file.py.
namespace gradmesh::data {

class StagedRowsWriter {
 public:
  // `path` is on this host.
  explicit StagedRowsWriter(std::string path) : path_(std::move(path)) {}

  absl::Status Add(RowBlock& block);
  // Without a block, the stream has the file's columns and no rows.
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
