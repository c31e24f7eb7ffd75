#ifndef GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_
#define GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/comm/communicator.h"

namespace gradmesh::rank {

// Takes lines from all ranks in any order, and has rank 0 write them in the order of their rows. A
// bad row gets the line "null".
class PredictionFile {
 public:
  static absl::StatusOr<PredictionFile> Open(FileSystem& files, const v1::Task& task,
                                             comm::Communicator& hosts);

  void Add(int64_t row, std::string_view line);
  // All ranks call these together, the first when all lines of some rows have been added.
  absl::Status Flush(Range rows);
  absl::Status Finish();

 private:
  explicit PredictionFile(comm::Communicator& hosts) : hosts_(&hosts) {}

  absl::StatusOr<std::string> Gather();
  void AddGapsBefore(int64_t row, std::string& text);
  absl::Status Write(std::string_view text);

  comm::Communicator* hosts_;
  std::string pending_;  // "ROW LINE\n" for each.

  // Only on rank 0.
  std::unique_ptr<File> file_;
  int64_t written_ = 0;
  std::shared_ptr<const std::string_view> mapped_gaps_;
  std::span<const int64_t> gaps_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_
