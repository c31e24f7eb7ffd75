#ifndef GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_
#define GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

struct ReadOptions {
  // Only what says how the files are written counts.
  v1::DataSpec spec;
  // How the training files were written, if the rows are for a model. This file may differ.
  std::optional<v1::DataSpec> inherited;
  // Each once.
  std::vector<std::string> wanted;
  // The others follow the wanted ones.
  bool wants_all = false;
  // The columns whose cells tell how numbers are written. With `wants_all`, all do.
  std::set<std::string> numeric;
  // The decimal marks that the job's files and those of its model show: "", ".", "," or both.
  std::string usual_marks;
  // Each row gets a line of results, so a table's rows with no value must keep their places.
  bool keeps_empty_rows = false;
};

// One data file. Errors in it are INVALID_ARGUMENT, and name the file and the line.
class RowSource {
 public:
  // Fills an empty block, on any thread. The cells may point into the parser and the source. Only
  // what is wrong beyond one row is an error.
  using Parser = absl::AnyInvocable<absl::Status(RowBlock&)>;

  // Blocks come from about so much of the file.
  static constexpr int64_t kBlockBytes = 1 << 19;

  virtual ~RowSource() = default;

  const FileFacts& facts() const { return facts_; }

  // Does only what must be done in order. Null at the end of the file.
  virtual absl::StatusOr<Parser> Next() = 0;
  // From 0 to 1.
  virtual double share_read() const = 0;

 protected:
  FileFacts facts_;
};

using OpenedSource = absl::StatusOr<std::unique_ptr<RowSource>>;

OpenedSource OpenRows(FileSystem& files, const std::string& path, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_
