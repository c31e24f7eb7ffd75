#include "common/checkpoint/folder.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/checkpoint/files.h"
#include "common/job/former_defaults.h"
#include "common/job/reflection.h"
#include "common/storage/checksums.h"
#include "common/storage/job_files.h"
#include "google/protobuf/json/json.h"
#include "re2/re2.h"

namespace gradmesh::checkpoint {
namespace {

constexpr std::string_view kInTransit = ".in-transit";
constexpr int64_t kLargestManifest = int64_t{1} << 30;

// Returns the start of manifest.json. The file is a JSON object that wraps the manifest, with a
// checksum over the manifest's exact bytes.
std::string OpeningFor(std::string_view manifest) {
  return absl::StrFormat(R"({"crc32c": "%08x", "manifest":)"
                         "\n",
                         ChecksumOf(manifest));
}
constexpr std::string_view kClosing = "}\n";

// Returns the manifest within the file's text, or nothing if the checksum is wrong.
std::optional<std::string_view> CheckedJson(std::string_view text) {
  const size_t opening = OpeningFor("").size();
  if (text.size() < opening + kClosing.size() || !text.ends_with(kClosing)) return std::nullopt;
  const std::string_view json = text.substr(opening, text.size() - opening - kClosing.size());
  return text.starts_with(OpeningFor(json)) ? std::optional(json) : std::nullopt;
}

// Refuses a later version before the checksum is verified, since that version may use another
// checksum. If one flipped bit in the version number explains a wrong checksum, the file passes,
// and is then reported as damaged.
absl::Status CheckVersion(const std::string& text) {
  // The data, the job and the plan have versions too, which are indented further.
  static const LazyRE2 field = {R"re(\n  "version": ((\d+)))re"};
  std::string_view digits;
  int version = 0;
  if (!RE2::PartialMatch(text, *field, &digits, &version)) return absl::OkStatus();
  absl::Status status = CheckFormatVersion("checkpoint", version, kCheckpointVersion);
  for (size_t bit = 0; !status.ok() && bit < 8 * digits.size(); ++bit) {
    std::string mended = text;
    mended[digits.data() - text.data() + bit / 8] ^= static_cast<char>(1 << bit % 8);
    if (CheckedJson(mended)) return absl::OkStatus();
  }
  return status;
}

// In an object store, each attempt writes a checkpoint's files in a subfolder of its own.
std::string SubfolderOf(std::string_view attempt_directory) {
  return "attempt-" + FileName(attempt_directory);
}

std::optional<int> AttemptOf(std::string_view subfolder) {
  static const LazyRE2 form = {R"(attempt-(\d+))"};
  int number = 0;
  return RE2::FullMatch(subfolder, *form, &number) ? std::optional(number) : std::nullopt;
}

bool IsAttemptsSubfolder(std::string_view name) { return AttemptOf(name).has_value(); }

bool IsBox(const v1::CheckpointFile::Piece& piece) {
  const auto is_size = [](int64_t size) { return size >= 0 && size <= INT64_MAX / 2; };
  return piece.offset_size() == piece.shape_size() &&
         std::ranges::all_of(piece.offset(), is_size) &&
         std::ranges::all_of(piece.shape(), is_size);
}

// A manifest is validated despite its checksum, which anyone who edits it can recompute.
bool IsSound(const v1::CheckpointFile& file) {
  const std::string& name = file.name();
  return (name == FileName(name) || IsAttemptsSubfolder(ParentOf(name))) && file.bytes() >= 0 &&
         file.bytes() <= file.crc32c_size() * kBlockBytes &&
         std::ranges::all_of(file.pieces(), IsBox);
}

absl::Status CheckFiles(FileSystem& files, const std::string& directory,
                        const v1::CheckpointManifest& manifest, bool thorough) {
  for (const v1::CheckpointFile& description : manifest.files()) {
    GM_ASSIGN_OR_RETURN(const auto file, OpenChecked(files, directory, description));
    char byte = 0;
    for (int64_t at = 0; thorough && at < description.bytes(); at += kBlockBytes) {
      GM_RETURN_IF_ERROR(file->ReadAt(at, {&byte, 1}).status());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> PathsIn(FileSystem& files,
                                                 const std::string& job_directory) {
  const std::string directory = JoinPath(job_directory, job_files::kCheckpoints);
  GM_ASSIGN_OR_RETURN(std::vector<std::string> names, ListIfExists(files, directory));
  for (std::string& name : names) name = JoinPath(directory, name);
  return names;
}

std::optional<int64_t> StepOf(const std::string& path) {
  static const LazyRE2 name = {R"(/step-(\d+)$)"};
  int64_t step = 0;
  return RE2::PartialMatch(path, *name, &step) ? std::optional(step) : std::nullopt;
}

absl::Status MoveAway(FileSystem& files, const std::string& directory, const std::string& target) {
  GM_ASSIGN_OR_RETURN(const bool exists, files.Exists(directory));
  if (!exists) return absl::OkStatus();
  GM_RETURN_IF_ERROR(files.RemoveAll(target));
  GM_RETURN_IF_ERROR(files.Move(directory, target));
  return files.SyncDirectory(ParentOf(directory));
}

// Moves a folder of an object store, file by file.
absl::Status MoveObjects(FileSystem& files, const std::string& from, const std::string& to) {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(files, from));
  for (const std::string& name : names) {
    const std::string source = JoinPath(from, name);
    GM_RETURN_IF_ERROR(IsAttemptsSubfolder(name) ? MoveObjects(files, source, JoinPath(to, name))
                                                 : files.Move(source, JoinPath(to, name)));
  }
  return absl::OkStatus();
}

absl::Status WriteManifest(FileSystem& files, const std::string& directory,
                           const v1::CheckpointManifest& manifest) {
  GM_RETURN_IF_ERROR(CheckFiles(files, directory, manifest, /*thorough=*/false));
  const std::string json = ToJson(manifest);
  return WriteFile(files, JoinPath(directory, job_files::kCheckpointManifest),
                   absl::StrCat(OpeningFor(json), json, kClosing));
}

// Removes the attempts' subfolders of a checkpoint's folder, except the one that its manifest
// names.
absl::Status RemoveUncommitted(FileSystem& files, const std::string& directory) {
  GM_ASSIGN_OR_RETURN(std::vector<std::string> names, ListIfExists(files, directory));
  const bool is_committed = std::ranges::count(names, job_files::kCheckpointManifest) > 0;
  std::erase_if(names, std::not_fn(IsAttemptsSubfolder));
  if (is_committed) {
    if (names.size() < 2) return absl::OkStatus();
    const absl::StatusOr<v1::CheckpointManifest> manifest = ReadManifest(files, directory);
    if (absl::IsDataLoss(manifest.status())) return absl::OkStatus();
    GM_RETURN_IF_ERROR(manifest.status());
    for (const v1::CheckpointFile& file : manifest->files()) {
      std::erase(names, ParentOf(file.name()));
    }
  }
  for (const std::string& name : names) {
    GM_RETURN_IF_ERROR(files.RemoveAll(JoinPath(directory, name)));
  }
  return absl::OkStatus();
}

}  // namespace

std::string StagedDirectoryOf(std::string_view attempt_directory, int64_t step) {
  if (!IsUrl(attempt_directory)) return DirectoryOf(attempt_directory, step);
  const std::string job_directory = ParentOf(ParentOf(attempt_directory));
  return JoinPath(DirectoryOf(job_directory, step), SubfolderOf(attempt_directory));
}

std::string DirectoryOf(std::string_view job_directory, int64_t step) {
  return JoinPath(job_directory, absl::StrFormat("%s/step-%09d", job_files::kCheckpoints, step));
}

absl::StatusOr<v1::CheckpointManifest> ReadManifest(FileSystem& files,
                                                    const std::string& directory) {
  const std::string path = JoinPath(directory, job_files::kCheckpointManifest);
  const absl::StatusOr<std::string> text = ReadFile(files, path, kLargestManifest);
  if (absl::IsNotFound(text.status())) return absl::DataLossError(path + " is missing");
  if (absl::IsOutOfRange(text.status())) return absl::DataLossError(text.status().message());
  GM_RETURN_IF_ERROR(text.status());

  GM_RETURN_IF_ERROR(Annotate(path, CheckVersion(*text)));
  const std::optional<std::string_view> json = CheckedJson(*text);
  v1::CheckpointManifest manifest;
  if (!json || !google::protobuf::json::JsonStringToMessage(*json, &manifest,
                                                            {.ignore_unknown_fields = true})
                    .ok()) {
    return absl::DataLossError(path + " has changed: its checksum is wrong");
  }
  // CheckVersion finds the number only in the indentation that this release writes.
  GM_RETURN_IF_ERROR(
      Annotate(path, CheckFormatVersion("checkpoint", manifest.version(), kCheckpointVersion)));
  UpgradeStoredJob(manifest.version(), *manifest.mutable_job());
  for (const v1::CheckpointFile& file : manifest.files()) {
    if (IsSound(file)) continue;
    return absl::DataLossError(
        absl::StrCat(path, " has an invalid entry for the file ", Quoted(file.name())));
  }
  return manifest;
}

v1::Checkpoint Summarize(const std::string& directory, const v1::CheckpointManifest& manifest) {
  v1::Checkpoint summary;
  summary.set_step(manifest.state().position().step());
  summary.set_directory(directory);
  for (const v1::CheckpointFile& file : manifest.files()) {
    summary.set_bytes(summary.bytes() + file.bytes());
  }
  if (manifest.state().has_score()) summary.set_score(manifest.state().score());
  return summary;
}

absl::StatusOr<v1::Job> ReadStatus(FileSystem& files, const std::string& job_directory) {
  const absl::StatusOr<std::string> text =
      ReadFile(files, JoinPath(job_directory, job_files::kStatus), kLargestManifest);
  if (absl::IsNotFound(text.status()) || absl::IsOutOfRange(text.status())) return v1::Job();
  GM_RETURN_IF_ERROR(text.status());
  v1::Job job;
  const absl::Status parsed =
      google::protobuf::json::JsonStringToMessage(*text, &job, {.ignore_unknown_fields = true});
  return parsed.ok() ? job : v1::Job();
}

absl::StatusOr<std::vector<v1::Checkpoint>> List(FileSystem& files,
                                                 const std::string& job_directory, bool thorough) {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> paths, PathsIn(files, job_directory));
  std::vector<v1::Checkpoint> found;
  for (const std::string& path : paths) {
    const std::optional<int64_t> step = StepOf(path);
    if (!step) continue;
    const absl::StatusOr<v1::CheckpointManifest> manifest = ReadManifest(files, path);
    const absl::Status status =
        manifest.ok() ? CheckFiles(files, path, *manifest, thorough) : manifest.status();
    if (!status.ok()) {
      // The checkpoint is still staged, or a running job has just removed it.
      const absl::StatusOr<std::vector<std::string>> names = files.List(path);
      if (absl::IsNotFound(names.status())) continue;
      GM_RETURN_IF_ERROR(names.status());
      if (!names->empty() && std::ranges::all_of(*names, IsAttemptsSubfolder)) continue;
    }
    if (!absl::IsDataLoss(status)) GM_RETURN_IF_ERROR(status);
    found.push_back(Summarize(path, manifest.value_or(v1::CheckpointManifest())));
    found.back().set_step(*step);
    found.back().set_damage(status.message());
  }
  std::ranges::sort(found, {}, &v1::Checkpoint::step);
  return found;
}

absl::Status Commit(FileSystem& files, const std::string& attempt_directory,
                    const std::string& job_directory, v1::CheckpointManifest manifest) {
  const int64_t step = manifest.state().position().step();
  const std::string directory = DirectoryOf(job_directory, step);
  GM_ASSIGN_OR_RETURN(const bool is_committed,
                      files.Exists(JoinPath(directory, job_files::kCheckpointManifest)));
  if (IsUrl(directory)) {
    for (v1::CheckpointFile& file : *manifest.mutable_files()) {
      file.set_name(JoinPath(SubfolderOf(attempt_directory), file.name()));
    }
    return is_committed ? absl::OkStatus() : WriteManifest(files, directory, manifest);
  }
  if (!is_committed) {
    // The files first leave the attempt's folder, in which its processes may still remove them.
    const std::string transit = absl::StrCat(directory, kInTransit);
    GM_RETURN_IF_ERROR(files.MakeDirectories(ParentOf(directory)));
    GM_RETURN_IF_ERROR(files.SyncDirectory(job_directory));
    GM_RETURN_IF_ERROR(MoveAway(files, StagedDirectoryOf(attempt_directory, step), transit));
    GM_RETURN_IF_ERROR(files.RemoveDrafts({transit}));
    GM_RETURN_IF_ERROR(WriteManifest(files, transit, manifest));
    GM_RETURN_IF_ERROR(files.Move(transit, directory));
  }
  return files.SyncDirectory(ParentOf(directory));
}

absl::Status Remove(FileSystem& files, const std::string& directory) {
  if (IsUrl(directory)) {
    GM_RETURN_IF_ERROR(files.RemoveAll(JoinPath(directory, job_files::kCheckpointManifest)));
    return files.RemoveAll(directory);
  }
  const std::string transit = absl::StrCat(directory, kInTransit);
  GM_RETURN_IF_ERROR(MoveAway(files, directory, transit));
  return files.RemoveAll(transit);
}

absl::Status SetAside(FileSystem& files, const std::string& directory) {
  return (IsUrl(directory) ? MoveObjects : MoveAway)(files, directory, directory + ".damaged");
}

absl::StatusOr<int> LastWriter(FileSystem& files, const std::string& job_directory) {
  int last = 0;
  if (!IsUrl(job_directory)) return last;
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> paths, PathsIn(files, job_directory));
  for (const std::string& path : paths) {
    GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(files, path));
    for (const std::string& name : names) last = std::max(last, AttemptOf(name).value_or(0));
  }
  return last;
}

absl::Status RemoveStaged(FileSystem& files, const std::string& attempt_directory,
                          int64_t up_to_step) {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> paths, PathsIn(files, attempt_directory));
  for (const std::string& path : paths) {
    if (StepOf(path).value_or(INT64_MAX) <= up_to_step) GM_RETURN_IF_ERROR(files.RemoveAll(path));
  }
  return absl::OkStatus();
}

absl::Status RemoveLeftovers(FileSystem& files, const std::string& job_directory,
                             int64_t up_to_step) {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> paths, PathsIn(files, job_directory));
  for (const std::string& path : paths) {
    if (const std::optional<int64_t> step = StepOf(path); IsUrl(path) && step) {
      if (*step <= up_to_step) GM_RETURN_IF_ERROR(RemoveUncommitted(files, path));
    }
    if (!path.ends_with(kInTransit)) continue;
    const std::optional<int64_t> step = StepOf(path.substr(0, path.size() - kInTransit.size()));
    if (step && *step <= up_to_step) GM_RETURN_IF_ERROR(files.RemoveAll(path));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::checkpoint
