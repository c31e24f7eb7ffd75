#ifndef GRADMESH_COORDINATOR_PERSISTENCE_JOB_FOLDER_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_JOB_FOLDER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "common/storage/job_files.h"
#include "coordinator/effects.h"
#include "coordinator/persistence/tensorboard_writer.h"

namespace gradmesh::coordinator {

// Reads and writes the folder of one job: its log, metrics, checkpoints, model and status. Ranks
// write only in the folder of their attempt, and this class publishes their files from there.
//
// Any call can be repeated after a crash or an error. Every method waits for the disk, so never
// call one under the Engine's lock. One thread at a time may use an object.
class JobFolder {
 public:
  JobFolder(FileSystem& files, std::string directory)
      : files_(&files),
        directory_(std::move(directory)),
        events_(files, Path(job_files::kTensorBoard)) {}

  // Returns the folder of the checkpoint from which the job would resume, or an empty string.
  absl::StatusOr<std::string> NewestCheckpoint(const v1::JobRecord& record) const;
  // Returns the highest number of an attempt's folder, including those of an earlier coordinator.
  absl::StatusOr<int> LastAttempt() const;

  // Appends the records that metrics.jsonl does not have yet, which are the last ones of the
  // report, and returns their number. Returns DATA_LOSS if the file has lost earlier records.
  absl::StatusOr<int> AddRecords(const v1::AttemptReport& report);
  // Writes the report's last `count` records for TensorBoard. A failed write is not repeated.
  absl::Status AddEvents(const v1::AttemptReport& report, int count);
  // Appends a line to job.log, without the job's data or the folders of its paths. After an error,
  // the line is written with the next one, or with the next records.
  absl::Status AddHistory(const v1::Job& job, absl::Time time, std::string_view text);

  // Syncs metrics.jsonl, and then commits a staged checkpoint.
  absl::StatusOr<v1::Checkpoint> Commit(int attempt, v1::CheckpointManifest manifest) const;
  // Removes the attempt's staged checkpoints up to a step.
  absl::Status Discard(int attempt, int64_t up_to_step) const;

  // Finds the newest intact checkpoint, here or in the folders of the jobs that this one resumes,
  // and cuts metrics.jsonl back to it. Returns INVALID_ARGUMENT, with nothing changed, if the job
  // is not the one that was saved, or would end before the folder's model did.
  absl::StatusOr<RewindResult> Rewind(const v1::JobRecord& record);

  // Moves an attempt's model into the job's folder.
  absl::Status PublishModel(int attempt, const v1::Job& job) const;
  // Publishes an ended job's profile, removes what its attempts have staged, and writes
  // status.json. It tries all three and returns the first error, but stops at an outage.
  absl::Status Finalize(const v1::Job& job);

  // A log that does not exist yet reads as empty.
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request, int attempt) const;
  // Metrics that do not exist yet read as empty. The caller must have checked the file's name.
  absl::StatusOr<v1::ReadJobFileResponse> Read(const v1::ReadJobFileRequest& request) const;

 private:
  std::string Path(std::string_view name) const { return JoinPath(directory_, name); }
  // Returns whether a job has trained or ended in this folder.
  absl::StatusOr<bool> HasRun() const;
  absl::Status WriteStatus(const v1::Job& job) const;
  // Removes the staged checkpoints and models of all attempts.
  absl::Status DiscardStaged();
  absl::Status WriteHistory();
  absl::Status PublishProfile() const;
  // Refuses a job that would replace the folder's model with one of fewer steps. The model may be
  // ahead of all checkpoints, if those were turned off, removed or damaged.
  absl::Status CheckGetsAsFarAsModel(const v1::JobRecord& record, const v1::Position& start) const;
  absl::Status SyncMetrics() const;
  absl::StatusOr<v1::ReadJobFileResponse> ReadPart(const std::string& path, int64_t offset) const;
  // Cuts metrics.jsonl to at most this many whole lines, and returns how many it has.
  absl::StatusOr<int64_t> CutMetrics(int64_t lines) const;
  absl::Status CopyMetricsFrom(const std::string& job_directory) const;

  FileSystem* files_;
  std::string directory_;
  std::optional<int64_t> records_;  // The lines of metrics.jsonl, if they have been counted.
  TensorBoardWriter events_;
  std::string unwritten_history_;
  // The lines of a refused job wait here until it is known whether the folder has an earlier run.
  // If it has, only `short_refusal_` is written.
  std::string refusal_;
  std::string short_refusal_;
  // DiscardStaged has cleaned the folders of the attempts before this one.
  int first_unswept_attempt_ = 1;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_JOB_FOLDER_H_
