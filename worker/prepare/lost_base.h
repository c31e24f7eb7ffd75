// Prepares a job that resumes although the model that it started from has been deleted. Its
// checkpoint has all that the job took from there.

#ifndef GRADMESH_WORKER_PREPARE_LOST_BASE_H_
#define GRADMESH_WORKER_PREPARE_LOST_BASE_H_

#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/data/request.h"

namespace gradmesh::prepare {

// Says which of a job's files are gone, and takes their contents from the checkpoint.
class LostBase {
 public:
  // Returns nothing if the job does not resume or lacks no file. A missing file counts only if the
  // checkpoint's job had one of its name, so that a mistyped path is still an error. `files` must
  // be from checkpoint::WithSavedInputs, and outlive the result.
  static absl::StatusOr<std::optional<LostBase>> Find(FileSystem& files, const v1::Task& task);

  bool lacks_program() const { return lacks_program_; }
  bool lacks_weights() const { return lacks_weights_; }

  // Gives `prepared` the job's exported Program, or its weights' shapes, if those are gone.
  absl::Status RestoreModel(v1::Prepared& prepared) const;
  // Makes all features keep the checkpoint's vocabularies and statistics.
  absl::Status RestoreEncoding(data::Request& request) const;
  // Copies what the checkpoint records of the weights, which must be those that are gone.
  void RestoreSummary(v1::DataSummary& data) const;

 private:
  LostBase(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  absl::Status Explain(const absl::Status& status) const;

  FileSystem* files_;
  std::string directory_;
  v1::CheckpointManifest manifest_;
  bool lacks_program_ = false;
  bool lacks_weights_ = false;
  std::set<std::string> lost_paths_;
};

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_LOST_BASE_H_
