#include "coordinator/persistence/rebuild.h"

#include <algorithm>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "coordinator/persistence/job_folder.h"
#include "coordinator/persistence/relocation.h"
#include "coordinator/task_pool.h"

namespace gradmesh::coordinator {
namespace {

constexpr size_t kMostRebuildThreads = 16;
// No account can have this name, so only administrators can use such a job.
constexpr char kUnknownOwner[] = "(unknown)";

using MaybeRecord = std::optional<v1::JobRecord>;

bool IsLostOrDamaged(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsDataLoss(status);
}

// A submission that the database has refused leaves an empty folder, which is no job.
absl::StatusOr<bool> HasFiles(FileSystem& files, const StorageSurvey& survey, int64_t id) {
  if (!survey.job_folders.contains(id)) return false;
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(files, survey.DirectoryOf(id)));
  return !names.empty();
}

// Returns the job in a folder's status.json, which is written only once the job's end is stored.
// The job has no state if that file is missing or damaged.
absl::StatusOr<v1::Job> ReadEnd(FileSystem& files, const StorageSurvey& survey, int64_t id) {
  GM_ASSIGN_OR_RETURN(const v1::Job job, checkpoint::ReadStatus(files, survey.DirectoryOf(id)));
  return job.id() == id && HasEnded(job) ? job : v1::Job();
}

// Lists the checkpoints anew, because status.json has no paths.
absl::Status ListCheckpoints(FileSystem& files, const std::string& directory, v1::Job& job) {
  GM_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, checkpoint::List(files, directory));
  job.clear_checkpoints();
  for (const v1::Checkpoint& each : all) {
    if (each.damage().empty()) *job.add_checkpoints() = each;
  }
  return absl::OkStatus();
}

absl::StatusOr<MaybeRecord> RecordFromFolder(FileSystem& files, const StorageSurvey& survey,
                                             int64_t id) {
  GM_ASSIGN_OR_RETURN(const bool has_files, HasFiles(files, survey, id));
  if (!has_files) {
    LOG_IF(WARNING, survey.copies.records.contains(id))
        << "job " << id << " is lost, because its record is damaged and it has no files";
    return MaybeRecord();
  }
  v1::JobRecord record;
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(job, ReadEnd(files, survey, id));
  job.set_directory(survey.DirectoryOf(id));
  GM_RETURN_IF_ERROR(ListCheckpoints(files, job.directory(), job));
  GM_ASSIGN_OR_RETURN(const int attempts, JobFolder(files, job.directory()).LastAttempt());
  record.set_attempts(attempts);
  job.clear_shared_with();
  job.add_warnings(
      "the job's record was lost, and was rebuilt from its folder without its sharing, its request "
      "id and its uploads");
  if (HasEnded(job)) return MaybeRecord(std::move(record));

  if (!job.checkpoints().empty()) {
    GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest saved,
                        checkpoint::ReadManifest(files, job.checkpoints().rbegin()->directory()));
    *job.mutable_spec() = saved.job();
    job.set_name(saved.job().name());
    *job.mutable_labels() = saved.job().labels();
  }
  job.set_id(id);
  job.set_owner(kUnknownOwner);
  job.set_state(v1::Job::FAILED);
  job.set_reason(absl::StrCat(
      "the job's record was lost before the job had ended. An administrator can share it with its "
      "owner, who goes on from its checkpoint with gradmesh submit JOB --resume ",
      id));
  job.mutable_failure()->set_message(job.reason());
  *job.mutable_end_time() = *job.mutable_submit_time() = ToTimestamp(absl::Now());
  return MaybeRecord(std::move(record));
}

// The record of a job that has not ended may lag behind its folder.
absl::Status CatchUpWithFolder(FileSystem& files, const StorageSurvey& survey,
                               v1::JobRecord& record) {
  v1::Job& job = *record.mutable_job();
  const std::string directory = survey.DirectoryOf(job.id());
  GM_ASSIGN_OR_RETURN(const int attempts, JobFolder(files, directory).LastAttempt());
  if (attempts > record.attempts()) {
    record.set_attempts(attempts);
    PrepareAgain(record, "the coordinator's database has been rebuilt");
  }
  GM_ASSIGN_OR_RETURN(v1::Job ended, ReadEnd(files, survey, job.id()));
  if (!HasEnded(ended)) return absl::OkStatus();
  // These fields are redacted in status.json, or may have changed since.
  *ended.mutable_spec() = job.spec();
  *ended.mutable_shared_with() = job.shared_with();
  ended.set_directory(job.directory());
  job = std::move(ended);
  record.clear_attempt();
  record.clear_train();
  return ListCheckpoints(files, directory, job);
}

// `is_current` says that the database which had `record` lacked no change.
absl::StatusOr<MaybeRecord> RebuildJob(FileSystem& files, const StorageSurvey& survey, int64_t id,
                                       MaybeRecord record, bool is_current) {
  const RecordFolder folder(files, survey.storage);
  absl::StatusOr<v1::JobRecord> copy = folder.ReadRecord(id);
  if (!IsLostOrDamaged(copy.status())) GM_RETURN_IF_ERROR(copy.status());
  if (copy.ok() && (!record || copy->revision() > record->revision())) {
    record = *std::move(copy);
    if (record->has_train()) {
      const absl::Status status = folder.ReadProgram(*record);
      if (!IsLostOrDamaged(status)) GM_RETURN_IF_ERROR(status);
      if (!status.ok()) PrepareAgain(*record, "the coordinator's database has been rebuilt");
    }
  } else if (!record) {
    return RecordFromFolder(files, survey, id);
  } else if (!copy.ok() && !is_current) {
    GM_ASSIGN_OR_RETURN(const bool has_files, HasFiles(files, survey, id));
    v1::Job& job = *record->mutable_job();
    const bool had_files =
        HasEnded(job) || record->attempts() > 0 ||
        (survey.summary && record->revision() <= survey.summary->copied_revision);
    // Only a deletion removes both the copy and the folder.
    if (absl::IsNotFound(copy.status()) && !has_files && had_files) return MaybeRecord();
    job.clear_shared_with();
    job.add_warnings(
        "the job's last changes were lost with the coordinator's database, so it is shared with "
        "nobody");
    if (!HasEnded(job)) {
      record->set_wants_pause(true);
      PrepareAgain(*record, "it may have been cancelled before its last changes were lost");
    }
  }
  if (!HasEnded(record->job())) GM_RETURN_IF_ERROR(CatchUpWithFolder(files, survey, *record));
  return record;
}

// A database of an earlier release has no storage id, so only its jobs can show where it belongs.
bool IsOfAnotherStorage(const StorageSurvey& survey, const Store::Contents& database) {
  if (!database.cluster.storage_id.empty()) return database.cluster.storage_id != survey.id;
  bool has_started_jobs = false;
  for (const auto& [id, record] : database.records) {
    if (survey.job_folders.contains(id)) return false;
    has_started_jobs |= !record.is_deleted() && record.attempts() > 0;
  }
  return has_started_jobs;
}

}  // namespace

absl::StatusOr<StorageSurvey> StorageSurvey::Take(FileSystem& files, std::string storage,
                                                  std::string id) {
  StorageSurvey survey = {.storage = std::move(storage), .id = std::move(id)};
  const RecordFolder folder(files, survey.storage);
  const absl::StatusOr<RecordFolder::Summary> summary = folder.ReadSummary();
  if (!IsLostOrDamaged(summary.status())) {
    GM_ASSIGN_OR_RETURN(survey.summary, summary);
  }
  GM_ASSIGN_OR_RETURN(survey.copies, folder.List());
  GM_ASSIGN_OR_RETURN(const auto names,
                      ListIfExists(files, JoinPath(survey.storage, job_files::kJobs)));
  for (const std::string& name : names) {
    if (int64_t job = 0; absl::SimpleAtoi(name, &job) && job > 0) survey.job_folders.insert(job);
  }
  return survey;
}

std::string StorageSurvey::DirectoryOf(int64_t job) const {
  return job_files::JobDirectory(storage, job);
}

absl::StatusOr<std::string> FindDatabaseFault(FileSystem& files, const StorageSurvey& survey,
                                              const Store::Contents& database) {
  if (!database.damage.empty()) return absl::StrCat("is damaged (", database.damage, ")");
  if (IsOfAnotherStorage(survey, database)) return "belongs to another storage";
  const auto outdated = [&](std::string_view evidence) {
    if (database.version == 0) {
      return std::string(
          "is missing or empty, or has lost its write-ahead log, but the storage has jobs");
    }
    return absl::StrCat("is older than the storage (", evidence,
                        "), so it is a backup, or its write-ahead log is lost or damaged");
  };
  if (survey.summary && survey.summary->cluster.revision > database.cluster.revision) {
    return outdated("it lacks the latest changes");
  }
  for (const int64_t id : survey.copies.records) {
    const bool is_known = database.records.contains(id);
    if (is_known && survey.summary) continue;
    // Without the summary, only the copies themselves show the storage's revision.
    const absl::StatusOr<v1::JobRecord> copy = RecordFolder(files, survey.storage).ReadRecord(id);
    if (!IsLostOrDamaged(copy.status())) GM_RETURN_IF_ERROR(copy.status());
    // A rebuild leaves out a job of which nothing is left but a damaged copy.
    if (!is_known && (copy.ok() || id > database.cluster.last_id)) {
      return outdated(absl::StrCat("it lacks job ", id));
    }
    if (copy.ok() && copy->revision() > database.cluster.revision) {
      return outdated(absl::StrCat("it lacks changes to job ", id));
    }
  }
  for (const int64_t id : survey.job_folders) {
    if (id <= database.cluster.last_id) continue;
    GM_ASSIGN_OR_RETURN(const bool has_files, HasFiles(files, survey, id));
    if (has_files) return outdated(absl::StrCat("it lacks job ", id));
  }
  for (const auto& [id, record] : database.records) {
    // A job's status.json may be written just before the copy of its end.
    const bool may_have_ended = record.has_attempt() || !survey.copies.records.contains(id);
    if (HasEnded(record.job()) || !may_have_ended || !survey.job_folders.contains(id)) continue;
    GM_ASSIGN_OR_RETURN(const v1::Job ended, ReadEnd(files, survey, id));
    if (HasEnded(ended)) return outdated(absl::StrCat("it lacks the end of job ", id));
  }
  return "";
}

absl::StatusOr<Store::Contents> RebuildContents(FileSystem& files, const StorageSurvey& survey,
                                                Store::Contents old) {
  if (IsOfAnotherStorage(survey, old)) old = {};
  const bool is_current = old.damage.empty() && survey.summary &&
                          old.cluster.revision >= survey.summary->cluster.revision;
  Store::Contents rebuilt = {.cluster = survey.summary && !is_current ? survey.summary->cluster
                                                                      : old.cluster};
  rebuilt.cluster.storage_id = survey.id;

  std::map<int64_t, absl::StatusOr<MaybeRecord>> jobs;
  for (const int64_t id : survey.job_folders) jobs[id] = MaybeRecord();
  for (const int64_t id : survey.copies.records) jobs[id] = MaybeRecord();
  for (auto& [id, record] : old.records) jobs[id] = MaybeRecord(std::move(record));
  {
    TaskPool readers("rebuild", kMostRebuildThreads);
    for (auto& job : jobs) {
      readers.Add(job.first, [&files, &survey, &job, is_current] {
        job.second = RebuildJob(files, survey, job.first, *std::move(job.second), is_current);
      });
    }
  }
  for (auto& [id, result] : jobs) {
    GM_ASSIGN_OR_RETURN(MaybeRecord record, std::move(result));
    rebuilt.cluster.last_id = std::max(rebuilt.cluster.last_id, id);
    if (!record) continue;
    rebuilt.cluster.revision = std::max(rebuilt.cluster.revision, record->revision());
    rebuilt.records[id] = *std::move(record);
  }
  return rebuilt;
}

}  // namespace gradmesh::coordinator
