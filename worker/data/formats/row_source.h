// The common interface of all data formats: open a file, and read it as blocks of cells.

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
  // Only the fields that describe the files' format are used.
  v1::DataSpec spec;
  // For inference, this says how the training files were written. It is a first guess, since this
  // file may differ.
  std::optional<v1::DataSpec> inherited;
  // The names of the columns to read, without repeats.
  std::vector<std::string> wanted;
  // If true, all other columns are read too, after the wanted ones.
  bool wants_all = false;
  // The columns whose cells tell how numbers are written. With `wants_all`, all do.
  std::set<std::string> numeric;
  // The columns whose cells hold or name image or sound files.
  std::set<std::string> media;
  // The decimal marks that the job's files and its model's files show: "", ".", "," or both.
  std::string usual_marks;
  // If true, rows with no value keep their places, because each row gets a line of predictions.
  bool keeps_empty_rows = false;
};

// One open data file. Faults in it are INVALID_ARGUMENT, and name the file and the line.
class RowSource {
 public:
  // Fills an empty block, on any thread. The cells may point into the parser and the source, so
  // both must outlive them. A bad row is recorded in the block; only a fault beyond one row is an
  // error.
  using Parser = absl::AnyInvocable<absl::Status(RowBlock&)>;

  // A block of a text format covers about this much of the file.
  static constexpr int64_t kBlockBytes = 1 << 19;

  virtual ~RowSource() = default;

  const FileFacts& facts() const { return facts_; }

  // Reads the next block's bytes and returns their parser, or null at the end of the file. Calls
  // must not overlap, so all the work that can run in parallel is left to the parser.
  virtual absl::StatusOr<Parser> Next() = 0;
  // Returns the fraction of the file that has been read, from 0 to 1.
  virtual double share_read() const = 0;

 protected:
  FileFacts facts_;
};

using OpenedSource = absl::StatusOr<std::unique_ptr<RowSource>>;

// Opens a file in the format that the job states, or else that its contents and extension show.
OpenedSource OpenRows(FileSystem& files, const std::string& path, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ROW_SOURCE_H_
