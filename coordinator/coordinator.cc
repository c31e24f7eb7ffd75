#include "coordinator/coordinator.h"

#include <algorithm>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"

namespace gradmesh::coordinator {
namespace {

// A crash may have come between the end of a job and its last files.
absl::Status FinalizeIfInterrupted(FileSystem& files, const v1::Job& job) {
  GM_ASSIGN_OR_RETURN(const bool has_status,
                      files.Exists(JoinPath(job.directory(), job_files::kStatus)));
  if (has_status) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const bool has_folder, files.Exists(job.directory()));
  // In an object store, a job that has written nothing yet has no folder.
  if (!has_folder && !IsUrl(job.directory())) return absl::OkStatus();
  return JobFolder(files, job.directory()).Finalize(job);
}

// The markers and the coordinator's own files may have changed since the job was stored.
void UpdateAccess(const FileRules& rules, v1::FileAccess& access) {
  access.clear_markers();
  access.mutable_markers()->insert(rules.markers.begin(), rules.markers.end());
  if (!access.is_confined()) return;
  for (const std::string& path : rules.hidden) {
    if (std::ranges::count(access.hidden(), path) == 0) access.add_hidden(path);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(FileSystem& bare, Options options) {
  Store::Contents contents;
  GM_ASSIGN_OR_RETURN(Persistence stored, OpenPersistence(bare, options, contents));
  std::unique_ptr<Coordinator> self(
      new Coordinator(std::move(stored), std::move(options), contents.cluster.last_id));
  self->Load(std::move(contents));
  return self;
}

v1::ClusterInfo Coordinator::InfoFor(const v1::Account& caller) const {
  v1::ClusterInfo info;
  info.set_version(kVersion);
  *info.mutable_caller() = caller;
  *info.mutable_roots() = AccessOf(options_.files, caller.name()).readable();
  info.set_reads_anywhere(!options_.files.confines);
  info.set_storage(options_.storage);
  info.set_storage_id(stored_.storage_id);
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

Coordinator::Coordinator(Persistence stored, Options options, int64_t last_id)
    : stored_(std::move(stored)),
      options_(std::move(options)),
      engine_(options_.rules, *stored_.files, *stored_.store),
      submitter_(options_, engine_, *stored_.files, *stored_.store, *stored_.uploads, last_id),
      control_(engine_, *stored_.store),
      reader_(engine_, *stored_.files),
      deleter_(options_, engine_, *stored_.files, *stored_.store, *stored_.uploads),
      gateway_(engine_, options_.storage, stored_.storage_id) {}

void Coordinator::Load(Store::Contents contents) {
  for (auto& [id, record] : contents.records) {
    if (record.is_deleted()) {
      deleter_.AddDeleted(record.job());
      continue;
    }
    UpdateAccess(options_.files, *record.mutable_access());
    uploads().Hold(record.access());
    if (!HasEnded(record.job()) || !contents.unfinalized.contains(id)) continue;
    const absl::Status status = FinalizeIfInterrupted(*stored_.files, record.job());
    LOG_IF(ERROR, !status.ok()) << Printable(status.message());
    if (status.ok()) store().NoteFinalized(id);
  }
  engine_.Update([&](StateMachine& machine) {
    for (const std::string& name : contents.cluster.drained_workers) machine.SetDrained(name, true);
    for (auto& [id, record] : contents.records) {
      if (!record.is_deleted()) machine.Admit(std::move(record));
    }
  });
}

}  // namespace gradmesh::coordinator
