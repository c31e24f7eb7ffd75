#include "coordinator/startup.h"

#include <array>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "coordinator/auth/cluster_files.h"
#include "coordinator/persistence/rebuild.h"
#include "coordinator/persistence/relocation.h"
#include "coordinator/persistence/storage_identity.h"

namespace gradmesh::coordinator {
namespace {

// The local copy of a log in an object store is kept this long after its last use.
constexpr absl::Duration kLogLife = absl::Minutes(10);
constexpr std::string_view kStorageLock = "coordinator.lock";

// The names of the files and folders beside the database are its own name with these endings.
constexpr std::array kSqliteEndings = {"", "-wal", "-shm", "-journal"};
constexpr char kLogsEnding[] = "-logs";
constexpr char kLockEnding[] = "-lock";
constexpr char kOwnerEnding[] = "-owner";
constexpr char kReserveEnding[] = "-reserve";
constexpr char kRebuildsEnding[] = "-rebuilds";

absl::StatusOr<std::string> MakeStorage(FileSystem& files, const std::string& storage) {
  std::string id = RandomHex(8);
  GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(storage, job_files::kStorageToken), id));
  return id;
}

// Keeps other coordinators off the storage, and adds to `markers` what shows that this still holds.
absl::Status LockStorage(FileSystem& files, const Options& options, Persistence& opened,
                         Markers& markers) {
  const auto take = [&](const std::string& path, const std::string& owner) -> absl::Status {
    absl::StatusOr<std::unique_ptr<FileLock>> lock = files.Lock(path, owner);
    if (absl::IsAlreadyExists(lock.status())) {
      return absl::FailedPreconditionError(
          absl::StrCat("another coordinator is using the storage at ", options.storage,
                       "; stop that one first"));
    }
    GM_ASSIGN_OR_RETURN(opened.locks.emplace_back(), std::move(lock));
    return absl::OkStatus();
  };
  const std::string path = JoinPath(options.storage, kStorageLock);
  // On a disk the lock names no owner, so that taking it needs no free space.
  if (!IsUrl(path)) return take(path, "");
  // A restart has the same owner, and so need not wait for the lease to expire. The local lock
  // shows that the earlier process is really gone.
  GM_RETURN_IF_ERROR(take(options.database + kLockEnding, ""));
  const std::string owner_file = options.database + kOwnerEnding;
  markers[path] = ReadFile(files, owner_file, /*limit=*/100).value_or("");
  if (markers[path].empty()) {
    markers[path] = RandomHex(16);
    WriteFile(files, owner_file, markers[path]).IgnoreError();  // The next start then waits.
  }
  return take(path, markers[path]);
}

// Makes a new database from the storage, and only then sets the old one aside. No Store may have
// the old one open.
absl::Status RebuildDatabase(FileSystem& files, const Options& options, const StorageSurvey& survey,
                             Store::Contents old) {
  GM_ASSIGN_OR_RETURN(Store::Contents contents, RebuildContents(files, survey, std::move(old)));
  const std::string folder =
      JoinPath(options.database + kRebuildsEnding,
               absl::FormatTime("%Y%m%dT%H%M%E6SZ", absl::Now(), absl::UTCTimeZone()));
  GM_RETURN_IF_ERROR(files.MakeDirectories(folder));
  const std::string draft = JoinPath(folder, "new.db");
  absl::Status status = Store(draft).Start(contents, {});
  // Closing has moved the write-ahead log into the file, unless the disk is full.
  if (status.ok() && files.Exists(draft + "-wal").value_or(true)) {
    status = absl::UnavailableError("cannot finish " + draft + "; its disk may be full");
  }
  if (!status.ok()) {
    files.RemoveAll(folder).IgnoreError();
    return status;
  }
  for (const char* ending : kSqliteEndings) {
    const absl::Status moved =
        files.Move(options.database + ending, JoinPath(folder, absl::StrCat("old.db", ending)));
    if (!absl::IsNotFound(moved)) GM_RETURN_IF_ERROR(moved);
  }
  GM_RETURN_IF_ERROR(files.SyncDirectory(ParentOf(options.database)));
  GM_RETURN_IF_ERROR(files.Move(draft, options.database));
  LOG(INFO) << "rebuilt the database with " << Counted(std::ssize(contents.records), "job")
            << "; what was left of the old one is in " << Printable(folder);
  return files.SyncDirectory(ParentOf(options.database));
}

absl::Status OpenDatabase(const Options& options, Persistence& opened, Store::Contents& contents) {
  opened.store = std::make_unique<Store>(
      options.database, options.job_directory.empty() ? options.database + kReserveEnding : "");
  GM_ASSIGN_OR_RETURN(contents, opened.store->Read());
  return absl::OkStatus();
}

// Refuses a database that disagrees with the storage, or rebuilds it if the options say so.
absl::Status CheckDatabase(const Options& options, const StorageSurvey& survey, Persistence& opened,
                           Store::Contents& contents) {
  GM_ASSIGN_OR_RETURN(const std::string fault, FindDatabaseFault(*opened.guard, survey, contents));
  if (fault.empty()) return absl::OkStatus();
  const std::string finding = absl::StrCat("the database ", options.database, " ", fault);
  if (!options.rebuilds_database) {
    return absl::FailedPreconditionError(
        absl::StrCat(finding, ". Nothing has been changed. If --database and --storage are right, ",
                     "start with --rebuild-database, which makes the database again from ",
                     options.storage, " and keeps the old file"));
  }
  LOG(WARNING) << Printable(finding);
  opened.store.reset();
  GM_RETURN_IF_ERROR(RebuildDatabase(*opened.guard, options, survey, std::move(contents)));
  return OpenDatabase(options, opened, contents);
}

absl::Status CloseFiles(const Options& options) {
  return CloseToOtherUsers(
      {options.storage, options.database, options.cache, PrivatePathsOf(options), options.accounts},
      options.umask);
}

// Returns whether space that is freed in the storage could serve a database whose disk is full.
bool MayShareDisk(FileSystem& files, const Options& options) {
  return IsInside(NormalPath(options.database), NormalPath(options.storage)) ||
         ErrnoOf(files.CheckRoom(options.storage, 1)) == ENOSPC;
}

// Frees the space of the models and checkpoints that were being written. This is a last resort,
// because a rank that is still writing one then fails.
absl::Status RemoveDraftsOfJobs(FileSystem& files, const StorageSurvey& survey) {
  for (const int64_t id : survey.job_folders) {
    const std::string attempts = JoinPath(survey.DirectoryOf(id), job_files::kAttempts);
    GM_RETURN_IF_ERROR(files.RemoveDrafts({attempts}));
    GM_ASSIGN_OR_RETURN(const std::vector<std::string> numbers, ListIfExists(files, attempts));
    for (const std::string& number : numbers) {
      // An earlier release gave the draft of a model this name.
      GM_RETURN_IF_ERROR(
          files.RemoveAll(absl::StrCat(attempts, "/", number, "/", job_files::kWeights, ".draft")));
    }
  }
  return absl::OkStatus();
}

// Starts the copier with the records that the storage lacks, as after a crash or an upgrade.
std::unique_ptr<RecordCopier> StartCopier(FileSystem& files, const StorageSurvey& survey,
                                          const Store::Contents& contents) {
  const int64_t copied = survey.summary ? survey.summary->copied_revision : 0;
  std::vector<JobSnapshot> uncopied;
  for (const auto& [id, record] : contents.records) {
    const bool has_files = survey.copies.records.contains(id) &&
                           survey.copies.programs.contains(id) == record.has_train();
    if (has_files && record.revision() <= copied) continue;
    JobSnapshot& job = uncopied.emplace_back(JobSnapshot{record});
    if (!record.has_train()) continue;
    job.program = std::shared_ptr<const v1::Program>(job.record.mutable_train()->release_program());
  }
  auto copier = std::make_unique<RecordCopier>(RecordFolder(files, survey.storage), copied,
                                               survey.copies.programs);
  // A storage that has never had a job or a drain gets no summary, so any database suits it.
  if (contents.cluster.last_id > 0 || !contents.cluster.drained_workers.empty() || survey.summary) {
    copier->Add(contents.cluster, std::move(uncopied));
  }
  return copier;
}

}  // namespace

absl::StatusOr<Persistence> OpenPersistence(FileSystem& bare, Options& options,
                                            Store::Contents& contents) {
  // The storage and the database of `gradmesh run` are new, and last only as long as it runs.
  const bool is_lasting = options.job_directory.empty();
  Persistence opened;
  GM_RETURN_IF_ERROR(OpenDatabase(options, opened, contents));
  GM_ASSIGN_OR_RETURN(opened.storage_id, IdentifyStorage(bare, options, contents));
  GM_RETURN_IF_ERROR(bare.MakeDirectories(options.storage));
  Markers markers;
  if (is_lasting) GM_RETURN_IF_ERROR(LockStorage(bare, options, opened, markers));
  if (opened.storage_id.empty()) {
    GM_ASSIGN_OR_RETURN(opened.storage_id, MakeStorage(bare, options.storage));
  }

  options.files.markers[JoinPath(options.storage, job_files::kStorageToken)] = opened.storage_id;
  if (!is_lasting) {
    const std::string lock = JoinPath(options.job_directory, job_files::kRunLock);
    const absl::StatusOr<std::string> owner = ReadFile(bare, lock, /*limit=*/100);
    if (!absl::IsNotFound(owner.status())) {
      GM_ASSIGN_OR_RETURN(options.files.markers[lock], owner);
    }
  }
  markers.insert(options.files.markers.begin(), options.files.markers.end());
  opened.guard = GuardMounts(bare, std::move(markers));
  FileSystem& files = *opened.guard;

  StorageSurvey survey;
  if (is_lasting) {
    GM_ASSIGN_OR_RETURN(survey, StorageSurvey::Take(files, options.storage, opened.storage_id));
    GM_RETURN_IF_ERROR(CheckDatabase(options, survey, opened, contents));
    // A refusal must come before the database is upgraded, so that the earlier release still
    // starts.
    GM_RETURN_IF_ERROR(CloseFiles(options));
    files.RemoveDrafts({JoinPath(options.storage, RecordFolder::kName)}).IgnoreError();
  }

  // Unfinished uploads may fill the disk, and opening removes them before the first write.
  opened.files = std::make_unique<LogSpool>(files, options.database + kLogsEnding, kLogLife);
  GM_ASSIGN_OR_RETURN(
      opened.uploads,
      Uploads::Open(*opened.files, JoinPath(options.storage, "uploads"), options.upload_limit));
  std::set<int64_t> relocated;
  for (auto& [id, record] : contents.records) {
    GM_ASSIGN_OR_RETURN(const bool has_moved,
                        is_lasting ? Relocate(*opened.files, options, record) : false);
    if (has_moved) relocated.insert(id);
  }
  contents.cluster.storage_id = opened.storage_id;
  absl::Status started = opened.store->Start(contents, relocated);
  if (!started.ok() && opened.store->found_disk_full() && MayShareDisk(files, options)) {
    RemoveDraftsOfJobs(files, survey).IgnoreError();
    started = opened.store->Start(contents, relocated);
  }
  GM_RETURN_IF_ERROR(started);
  if (!is_lasting) return opened;
  // A default ACL may have opened the files that were just made.
  GM_RETURN_IF_ERROR(CloseFiles(options));

  LOG_IF(INFO, !relocated.empty()) << "the storage has moved, so the paths of "
                                   << Counted(std::ssize(relocated), "job") << " have changed";
  opened.store->CopyWith(StartCopier(files, survey, contents));
  const absl::Status remembered = RememberStorage(bare, options, opened.storage_id);
  // A database outside the storage remembers the id too.
  LOG_IF(WARNING,
         !remembered.ok() && IsInside(NormalPath(options.database), NormalPath(options.storage)))
      << "a later start may not notice that the storage is not mounted: "
      << Printable(remembered.message());
  return opened;
}

std::vector<std::string> PrivatePathsOf(const Options& options) {
  // These folders are named one by one, so that no root inside the storage opens them.
  std::vector<std::string> paths = {options.storage,
                                    JoinPath(options.storage, job_files::kJobs),
                                    JoinPath(options.storage, "uploads"),
                                    JoinPath(options.storage, RecordFolder::kName),
                                    JoinPath(options.storage, kStorageLock),
                                    options.cache};
  for (const char* ending : kSqliteEndings) paths.push_back(options.database + ending);
  for (const char* ending :
       {kLogsEnding, kLockEnding, kOwnerEnding, kReserveEnding, kRebuildsEnding}) {
    paths.push_back(options.database + ending);
  }
  return paths;
}

}  // namespace gradmesh::coordinator
