#include "coordinator/jobs/assignments.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/random.h"
#include "common/storage/job_files.h"

namespace gradmesh::coordinator {
namespace {

v1::Task MakeTask(const v1::JobRecord& record) {
  v1::Task task;
  *task.mutable_attempt() = LatestAttempt(record);
  *task.mutable_spec() = record.job().spec();
  task.set_directory(job_files::AttemptDirectory(record.job().directory(), record.attempts()));
  v1::FileAccess& access = *task.mutable_access() = record.access();
  access.add_writable(task.directory());
  if (record.has_train()) {
    *task.mutable_train() = record.train();
    access.add_readable(record.train().data().directory());
    // In an object store, checkpoints are staged where they will stay.
    if (IsUrl(task.directory())) {
      access.add_writable(JoinPath(record.job().directory(), job_files::kCheckpoints));
    }
    if (!record.train().checkpoint().empty()) access.add_readable(record.train().checkpoint());
  } else {
    task.mutable_prepare()->set_cache_directory(record.cache_directory());
    task.mutable_prepare()->set_cache_limit(record.cache_limit());
    access.add_writable(record.cache_directory());
    task.mutable_prepare()->set_checkpoint(record.first_checkpoint());
    if (!record.job().checkpoints().empty()) {
      task.mutable_prepare()->set_checkpoint(record.job().checkpoints().rbegin()->directory());
    }
    if (!task.prepare().checkpoint().empty()) access.add_readable(task.prepare().checkpoint());
  }
  return task;
}

}  // namespace

v1::AttemptId LatestAttempt(const v1::JobRecord& record) {
  v1::AttemptId attempt;
  attempt.set_job(record.job().id());
  attempt.set_number(record.attempts());
  return attempt;
}

v1::Task SharedTask::Build() const {
  v1::Task whole = *task;
  if (whole.has_train()) *whole.mutable_train()->mutable_program() = *program;
  for (const std::string& folder : data_in_use) whole.mutable_prepare()->add_in_use(folder);
  return whole;
}

void Assignments::Add(const v1::JobRecord& record, bool adopted) {
  const int64_t id = record.job().id();
  attempts_[id] = {&record, std::make_shared<const v1::Task>(MakeTask(record))};
  for (const v1::WorkerInfo& worker : record.attempt().workers()) jobs_on_[worker.id()].insert(id);
  if (!adopted) Update(record);
}

void Assignments::Update(const v1::JobRecord& record) {
  const int64_t revision = jobs_.MarkChanged(record.job().id());
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    last_change_[worker.id()] = revision;
  }
}

void Assignments::Remove(const v1::JobRecord& record) {
  Update(record);
  attempts_.erase(record.job().id());
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    jobs_on_[worker.id()].erase(record.job().id());
    if (jobs_on_[worker.id()].empty()) jobs_on_.erase(worker.id());
  }
}

void Assignments::AddDaemons(const v1::AttemptReport& report) {
  for (const v1::Daemon& daemon : report.daemons()) {
    attempts_.at(report.attempt().job()).daemons[daemon.address()] = daemon;
  }
}

const std::set<int64_t>& Assignments::JobsOn(const std::string& worker_id) const {
  static const auto& none = *new std::set<int64_t>;
  const auto found = jobs_on_.find(worker_id);
  return found == jobs_on_.end() ? none : found->second;
}

bool Assignments::AreStored(const std::string& worker_id) const {
  const auto found = last_change_.find(worker_id);
  return found == last_change_.end() || saves_.HasStored(found->second);
}

uint64_t Assignments::RevisionFor(const std::string& worker_id) const {
  uint64_t revision = 0;
  for (const int64_t id : JobsOn(worker_id)) {
    const auto& [record, task, daemons] = attempts_.at(id);
    revision = DeriveKey(revision, absl::StrCat(id, " ", record->attempts(), " ", daemons.size(),
                                                " ", record->attempt().checkpoint_requests(), " ",
                                                record->attempt().stop_reason()));
  }
  return revision;
}

v1::AssignmentSet Assignments::AssignedTo(const std::string& worker_id) const {
  v1::AssignmentSet assigned;
  assigned.set_revision(RevisionFor(worker_id));
  for (const int64_t id : JobsOn(worker_id)) {
    const Attempt& attempt = attempts_.at(id);
    v1::Assignment& assignment = *assigned.add_assignments() = AssignmentFor(attempt, worker_id);
    *assignment.mutable_task()->mutable_attempt() = attempt.task->attempt();
    if (attempt.task->has_prepare()) assignment.mutable_task()->mutable_prepare();
  }
  return assigned;
}

absl::StatusOr<SharedTask> Assignments::FindTask(const v1::AttemptId& id) const {
  const auto found = attempts_.find(id.job());
  if (found == attempts_.end() || found->second.task->attempt().number() != id.number()) {
    return absl::NotFoundError(
        absl::StrCat("attempt ", id.number(), " of job ", id.job(), " is not running"));
  }
  const Attempt& attempt = found->second;
  SharedTask shared = {attempt.task, jobs_.ProgramOf(id.job())};
  if (attempt.task->has_prepare()) {
    shared.data_in_use = DataInUse(attempt.record->cache_directory());
  }
  return shared;
}

void Assignments::ForgetStoredChanges() {
  std::erase_if(last_change_, [&](const auto& entry) { return saves_.HasStored(entry.second); });
}

v1::Assignment Assignments::AssignmentFor(const Attempt& attempt, const std::string& worker_id) {
  const v1::JobRecord::Attempt& stored = attempt.record->attempt();
  const auto& workers = stored.workers();
  const auto own = std::ranges::find(workers, worker_id, &v1::WorkerInfo::id);

  v1::Assignment assignment;
  // The workers of one host are one node to MPI, and the first of them starts all its ranks.
  std::map<std::string_view, const v1::WorkerInfo*> first_on;
  for (int rank = 0; rank < workers.size(); ++rank) {
    first_on.try_emplace(workers[rank].host(), &workers[rank]);
    if (workers[rank].id() != worker_id) continue;
    assignment.add_ranks(rank);
    if (!stored.gpus().empty()) assignment.add_gpus(stored.gpus(rank));
  }
  const bool spans_hosts = first_on.size() > 1;
  if (spans_hosts) {
    assignment.set_launching_host(absl::StrCat(workers[0].host(), " (", workers[0].address(), ")"));
  }
  if (workers[0].id() == worker_id) {
    for (const v1::WorkerInfo& worker : workers) {
      auto& place = *assignment.add_rank_addresses();
      place.set_lease_address(worker.lease_address());
      if (spans_hosts) place.set_address(first_on[worker.host()]->address());
    }
  } else if (const auto daemon = attempt.daemons.find(own->address());
             daemon != attempt.daemons.end() && first_on[own->host()] == &*own) {
    *assignment.mutable_daemon() = daemon->second;
  }
  assignment.mutable_guidance()->set_checkpoint_requests(stored.checkpoint_requests());
  assignment.mutable_guidance()->set_stop(!stored.stop_reason().empty());
  return assignment;
}

std::vector<std::string> Assignments::DataInUse(const std::string& cache_directory) const {
  std::set<std::string_view> folders;
  for (const auto& [id, attempt] : attempts_) {
    if (attempt.record->has_train() && attempt.record->cache_directory() == cache_directory) {
      folders.insert(attempt.record->train().data().directory());
    }
  }
  return {folders.begin(), folders.end()};
}

}  // namespace gradmesh::coordinator
