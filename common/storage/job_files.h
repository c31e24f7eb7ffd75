#ifndef GRADMESH_COMMON_STORAGE_JOB_FILES_H_
#define GRADMESH_COMMON_STORAGE_JOB_FILES_H_

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "common/storage/file_system.h"

// The names in a job's folder; see docs/formats.md.
namespace gradmesh::job_files {

// In the storage root. By its contents a worker knows that it sees the coordinator's.
inline constexpr std::string_view kStorageToken = "storage.id";

// Written by the coordinator.
inline constexpr std::string_view kMetrics = "metrics.jsonl";
inline constexpr std::string_view kHistory = "job.log";
inline constexpr std::string_view kStatus = "status.json";
inline constexpr std::string_view kTensorBoard = "tensorboard";
inline constexpr std::string_view kAttempts = "attempts";
inline constexpr std::string_view kCheckpoints = "checkpoints";
inline constexpr std::string_view kCheckpointManifest = "manifest.json";

// A model. An attempt writes these in its own folder, and the coordinator publishes them in this
// order, so a folder with weights has the rest too.
inline constexpr std::string_view kVocabularies = "vocabularies.json";
inline constexpr std::string_view kProgram = "program.gmp";
inline constexpr std::string_view kModelManifest = "model.json";
inline constexpr std::string_view kWeights = "model.safetensors";
inline constexpr std::array kModel = {kVocabularies, kProgram, kModelManifest, kWeights};

// Published in the same way, by a job that applies a model.
inline constexpr std::string_view kPredictions = "predictions.jsonl";
// And by one that asks for it.
inline constexpr std::string_view kProfile = "profile.json";

// Whether a user's file may have it, in the folder of a job, an attempt or a checkpoint.
inline bool IsFreeName(std::string_view name) {
  constexpr std::array kOthers = {
      kMetrics, kStatus, kTensorBoard, kAttempts, kCheckpoints, kCheckpointManifest, kProfile};
  return !name.empty() && !name.starts_with('.') && !name.ends_with(".safetensors") &&
         !name.ends_with(".log") && !name.ends_with(".draft") &&
         std::ranges::count(kModel, name) + std::ranges::count(kOthers, name) == 0;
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
