#include "coordinator/coordinator.h"

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"

namespace gradmesh::coordinator {
namespace {

// The local copy of a log in an object store is kept this long after its last use.
constexpr absl::Duration kLogLife = absl::Minutes(10);

absl::StatusOr<std::string> ReadOrMakeToken(FileSystem& files, const std::string& storage) {
  const std::string path = JoinPath(storage, job_files::kStorageToken);
  GM_ASSIGN_OR_RETURN(const bool exists, files.Exists(path));
  if (!exists) GM_RETURN_IF_ERROR(WriteFile(files, path, RandomHex(8)));
  return ReadFile(files, path, /*limit=*/100);
}

// A crash may have come between the end of a job and its last files.
void FinalizeIfInterrupted(FileSystem& files, const v1::Job& job) {
  if (!HasEnded(job) ||
      files.Exists(JoinPath(job.directory(), job_files::kStatus)).value_or(true) ||
      !files.Exists(job.directory()).value_or(false)) {
    return;
  }
  const absl::Status status = JobFolder(files, job.directory()).Finalize(job);
  LOG_IF(ERROR, !status.ok()) << Printable(status.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(FileSystem& bare, Options options) {
  GM_RETURN_IF_ERROR(bare.MakeDirectories(options.storage));
  GM_ASSIGN_OR_RETURN(auto store, Store::Open(options.database));
  GM_ASSIGN_OR_RETURN(const int64_t last_id, store->LastId());
  GM_ASSIGN_OR_RETURN(std::string token, ReadOrMakeToken(bare, options.storage));
  options.files.markers[JoinPath(options.storage, job_files::kStorageToken)] = token;
  if (!options.job_directory.empty()) {
    const std::string lock = JoinPath(options.job_directory, job_files::kRunLock);
    const absl::StatusOr<std::string> owner = ReadFile(bare, lock, /*limit=*/100);
    if (!absl::IsNotFound(owner.status())) {
      GM_ASSIGN_OR_RETURN(options.files.markers[lock], owner);
    }
  }
  Storage storage = {.guard = GuardMounts(bare, options.files.markers)};
  storage.files = std::make_unique<LogSpool>(*storage.guard, options.database + "-logs", kLogLife);
  FileSystem& files = *storage.files;
  GM_ASSIGN_OR_RETURN(auto uploads, Uploads::Open(files, JoinPath(options.storage, "uploads"),
                                                  options.upload_limit));
  std::unique_ptr<Coordinator> self(new Coordinator(std::move(storage), std::move(options),
                                                    std::move(token), std::move(store),
                                                    std::move(uploads), last_id));
  GM_RETURN_IF_ERROR(self->Load(files));
  return self;
}

v1::ClusterInfo Coordinator::InfoFor(const v1::Account& caller) const {
  v1::ClusterInfo info;
  info.set_version(kVersion);
  *info.mutable_caller() = caller;
  *info.mutable_roots() = AccessOf(options_.files, caller.name()).readable();
  info.set_reads_anywhere(!options_.files.confines);
  info.set_storage(options_.storage);
  info.set_storage_id(storage_token_);
  return info;
}

absl::Duration Coordinator::Tick(absl::Duration timeout) {
  const absl::Duration advancing = engine_.Tick(timeout);
  const absl::Time start = absl::Now();
  gateway_.SendAssignments();
  return advancing + (absl::Now() - start);
}

void Coordinator::Stop() {
  engine_.Stop();
  gateway_.SendAssignments();
}

Coordinator::Coordinator(Storage storage, Options options, std::string storage_token,
                         std::unique_ptr<Store> store, std::unique_ptr<Uploads> uploads,
                         int64_t last_id)
    : storage_(std::move(storage)),
      options_(std::move(options)),
      storage_token_(std::move(storage_token)),
      store_(std::move(store)),
      uploads_(std::move(uploads)),
      engine_(options_.rules, *storage_.files, *store_),
      submitter_(options_, engine_, *storage_.files, *store_, *uploads_, last_id),
      control_(engine_, *store_),
      reader_(engine_, *storage_.files),
      deleter_(options_, engine_, *storage_.files, *store_, *uploads_),
      gateway_(engine_, options_.storage, storage_token_) {}

absl::Status Coordinator::Load(FileSystem& files) {
  GM_ASSIGN_OR_RETURN(std::vector<v1::JobRecord> records, store_->Load());
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> drained, store_->DrainedWorkers());
  for (v1::JobRecord& record : records) {
    if (record.is_deleted()) {
      deleter_.AddDeleted(record.job());
    } else {
      record.mutable_access()->mutable_markers()->clear();
      record.mutable_access()->mutable_markers()->insert(options_.files.markers.begin(),
                                                         options_.files.markers.end());
      uploads_->Hold(record.access());
      FinalizeIfInterrupted(files, record.job());
    }
  }
  engine_.Update([&](StateMachine& machine) {
    for (const std::string& name : drained) machine.SetDrained(name, true);
    for (v1::JobRecord& record : records) {
      if (!record.is_deleted()) machine.Admit(std::move(record));
    }
  });
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
