// Reads a data file on several threads, with results and errors that do not depend on their number.

#ifndef GRADMESH_WORKER_DATA_PIPELINE_H_
#define GRADMESH_WORKER_DATA_PIPELINE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// Parses each block of a file and calls `process` on it, in parallel with other blocks. Then calls
// `commit` on it, one block at a time and in the file's order. Both get their thread's number, and
// `commit` also gets the fraction of the file that has been read. Returns the first error in the
// file's order.
absl::Status ForEachBlock(RowSource& source, int threads,
                          absl::FunctionRef<void(RowBlock&, int)> process,
                          absl::FunctionRef<absl::Status(RowBlock&, int, double)> commit);

// Counts a job's bad rows against `data.max_bad_rows`.
class BadRows {
 public:
  // With `excuses_empty`, a bad row that has no value at all does not count against the limit.
  explicit BadRows(int64_t allowed, bool excuses_empty = false)
      : allowed_(allowed), excuses_empty_(excuses_empty) {}

  // Counts a block's bad rows. Returns INVALID_ARGUMENT at the first that exceeds the limit.
  absl::Status Add(const RowBlock& block);
  int64_t count() const { return count_; }
  // Returns a warning for each of the first few bad rows, and one with their total.
  std::vector<std::string> Warnings() const;

 private:
  const int64_t allowed_;
  const bool excuses_empty_;
  int64_t count_ = 0;
  int64_t excused_ = 0;
  std::vector<std::string> first_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PIPELINE_H_
