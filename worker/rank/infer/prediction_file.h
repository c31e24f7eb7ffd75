#ifndef GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_
#define GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/comm/communicator.h"

namespace gradmesh::rank {

// The file of predictions, with one line for each input row. Ranks add lines in any order, and rank
// 0 writes them in the order of the rows. A bad row that was skipped gets the line "null", and
// the line of a folder's image or sound begins with its path.
class PredictionFile {
 public:
  static absl::StatusOr<PredictionFile> Open(FileSystem& files, const v1::Task& task,
                                             comm::Communicator& hosts);

  void Add(int64_t row, std::string_view line);
  // All ranks must call Flush and Finish together. Flush writes the lines of `rows`, all of which
  // must have been added.
  absl::Status Flush(Range rows);
  absl::Status Finish();

 private:
  explicit PredictionFile(comm::Communicator& hosts) : hosts_(&hosts) {}

  absl::StatusOr<std::string> Gather();
  void AddGapsBefore(int64_t row, std::string& text);

  comm::Communicator* hosts_;
  std::string pending_;  // Holds "ROW LINE\n" for each added line.

  // Only rank 0 uses the members below. The gaps are the places of the skipped rows.
  std::unique_ptr<Writer> file_;
  std::vector<int64_t> gaps_;
  size_t next_gap_ = 0;
  // These are the rows' kFileNames, if the job reads images or sounds.
  std::vector<std::string> file_names_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_INFER_PREDICTION_FILE_H_
