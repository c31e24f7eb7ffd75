#ifndef GRADMESH_COORDINATOR_JOB_FOLDER_H_
#define GRADMESH_COORDINATOR_JOB_FOLDER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "common/storage/job_files.h"
#include "coordinator/effects.h"
#include "coordinator/event_log.h"

namespace gradmesh::coordinator {

// The files that the coordinator keeps for one job. After a crash, any call can be made again.
class JobFolder {
 public:
  JobFolder(FileSystem& files, std::string directory)
      : files_(&files),
        directory_(std::move(directory)),
        events_(files, Path(job_files::kTensorBoard)) {}

  // Returns the manifest of the checkpoint from which the job would go on, if there is one.
  std::optional<v1::CheckpointManifest> NewestCheckpoint(const v1::JobRecord& record) const;

  // The highest number that an attempt has had here, also one of an earlier coordinator.
  int LastAttempt() const;

  // Appends the records that metrics.jsonl does not have yet, and returns how many those were. They
  // are the last ones of the report. DATA_LOSS if earlier ones are gone.
  absl::StatusOr<int> AddRecords(const v1::AttemptReport& report);
  // The same `count` records for TensorBoard. Those that fail are missing there for good.
  absl::Status AddEvents(const v1::AttemptReport& report, int count);

  absl::Status AddHistory(const v1::Job& job, absl::Time time, std::string_view text) const;
  absl::Status WriteStatus(const v1::Job& job) const;

  absl::StatusOr<v1::Checkpoint> Commit(int attempt, v1::CheckpointManifest manifest) const;
  absl::Status Discard(int attempt, int64_t up_to_step) const;
  // Of all attempts.
  absl::Status DiscardDrafts() const;

  // Finds the newest whole checkpoint, here or in the folders that the job continues, and leaves
  // metrics.jsonl with the lines up to it. INVALID_ARGUMENT, with nothing changed, if the job is
  // not the one that was saved, or would end before the folder's model did.
  absl::StatusOr<Rewinding> Rewind(const v1::JobRecord& record);

  // Moves an attempt's model into the folder.
  absl::Status PublishModel(int attempt, const v1::JobSpec& spec) const;
  // Likewise the newest profile of any attempt, if there is one.
  absl::Status PublishProfile() const;

  // A log that does not exist yet is empty.
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request, int attempt) const;
  // So are metrics. The caller has checked the name.
  absl::StatusOr<v1::ReadJobFileResponse> Read(const v1::ReadJobFileRequest& request) const;

 private:
  std::string Path(std::string_view name) const { return JoinPath(directory_, name); }
  // Whether the job was refused before it changed anything of the run that the folder holds.
  bool IsRefusedResume(const v1::Job& job) const;
  // The model may be ahead of all checkpoints, if those were turned off, removed or damaged.
  absl::Status CheckGetsAsFarAsModel(const v1::JobRecord& record, const v1::Position& start) const;
  absl::Status SyncMetrics() const;
  absl::StatusOr<v1::ReadJobFileResponse> ReadPart(const std::string& path, int64_t offset) const;
  // Keeps at most so many whole lines, and returns how many there are.
  absl::StatusOr<int64_t> CutMetrics(int64_t lines) const;
  absl::Status CopyMetricsFrom(const std::string& job_directory) const;

  FileSystem* files_;
  std::string directory_;
  std::optional<int64_t> records_;
  EventLog events_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOB_FOLDER_H_
