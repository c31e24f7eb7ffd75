#ifndef GRADMESH_WORKER_DATA_PIPELINE_H_
#define GRADMESH_WORKER_DATA_PIPELINE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// Reads a file on several threads. Each block is first shown to `study`, beside other blocks, and
// then to `take`, alone and in order, with the share of the file that has been read. Both get the
// number of their thread. The error is the first in the file, however many threads there are.
absl::Status ForEachBlock(RowSource& source, int threads,
                          absl::FunctionRef<void(RowBlock&, int)> study,
                          absl::FunctionRef<absl::Status(RowBlock&, int, double)> take);

// Counts the bad rows of a job against its allowance.
class BadRows {
 public:
  // With `excuses_empty`, a bad row that has no value at all does not use the allowance up.
  explicit BadRows(int64_t allowed, bool excuses_empty = false)
      : allowed_(allowed), excuses_empty_(excuses_empty) {}

  absl::Status Add(const RowBlock& block);
  int64_t count() const { return count_; }
  // With the first few.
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
