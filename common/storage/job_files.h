// The names of the files in a job's folder; see docs/formats.md.

#ifndef GRADMESH_COMMON_STORAGE_JOB_FILES_H_
#define GRADMESH_COMMON_STORAGE_JOB_FILES_H_

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/storage/disk.h"

namespace gradmesh::job_files {

// This file is in the storage root. A worker checks its contents to be sure that it sees the same
// storage as the coordinator.
inline constexpr std::string_view kStorageToken = "storage.id";

// This folder of the storage root has a folder for each job.
inline constexpr std::string_view kJobs = "jobs";

// `gradmesh run` locks this file in the job's folder while it runs. Its contents mark the folder,
// as storage.id does the storage.
inline constexpr std::string_view kRunLock = ".gradmesh-lock";

// The coordinator writes these.
inline constexpr std::string_view kMetrics = "metrics.jsonl";
inline constexpr std::string_view kHistory = "job.log";
inline constexpr std::string_view kStatus = "status.json";
inline constexpr std::string_view kTensorBoard = "tensorboard";
inline constexpr std::string_view kAttempts = "attempts";
inline constexpr std::string_view kCheckpoints = "checkpoints";
inline constexpr std::string_view kCheckpointManifest = "manifest.json";

// These files make up a model. An attempt writes them in its own folder, and the coordinator
// publishes them in this order, so a folder that has the weights has the rest too.
inline constexpr std::string_view kVocabularies = "vocabularies.json";
inline constexpr std::string_view kProgram = "program.gmp";
inline constexpr std::string_view kModelManifest = "model.json";
inline constexpr std::string_view kWeights = "model.safetensors";
// A large model has this file in place of kWeights, which is published after the files that it
// names; see common/checkpoint/model_weights.h.
inline constexpr std::string_view kWeightsIndex = "model.safetensors.index.json";
inline constexpr std::array kModel = {kVocabularies, kProgram, kModelManifest, kWeights};

// An inference job publishes its predictions in the same way.
inline constexpr std::string_view kPredictions = "predictions.jsonl";
// A job with `profile` publishes its trace in the same way.
inline constexpr std::string_view kProfile = "profile.json";

// Returns whether an attachment may have this name without clashing with a file in the folder of a
// job, an attempt or a checkpoint.
inline bool IsFreeName(std::string_view name) {
  constexpr std::array kOthers = {
      kMetrics, kStatus, kTensorBoard, kAttempts, kCheckpoints, kCheckpointManifest, kProfile};
  return !name.empty() && !name.starts_with('.') && !name.ends_with(".safetensors") &&
         !name.ends_with(".log") && !name.ends_with(".draft") && !IsDraftName(name) &&
         name != kWeightsIndex &&
         std::ranges::count(kModel, name) + std::ranges::count(kOthers, name) == 0;
}

inline std::string JobDirectory(std::string_view storage, int64_t id) {
  return JoinPath(storage, absl::StrCat(kJobs, "/", id));
}
inline std::string AttemptDirectory(std::string_view job_directory, int attempt) {
  return JoinPath(job_directory, absl::StrCat(kAttempts, "/", attempt));
}

inline std::string RankLog(std::string_view attempt_directory, int rank) {
  return JoinPath(attempt_directory, absl::StrCat("rank-", rank, ".log"));
}

inline std::string LauncherLog(std::string_view attempt_directory, int first_rank) {
  return JoinPath(attempt_directory, absl::StrCat("launcher-", first_rank, ".log"));
}

inline std::string NcclLog(std::string_view attempt_directory, int rank) {
  return JoinPath(attempt_directory, absl::StrCat("nccl-", rank, ".log"));
}

}  // namespace gradmesh::job_files

#endif  // GRADMESH_COMMON_STORAGE_JOB_FILES_H_
