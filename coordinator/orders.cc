#include "coordinator/orders.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/storage/job_files.h"

namespace gradmesh::coordinator {

v1::AttemptId LatestAttempt(const v1::JobRecord& record) {
  v1::AttemptId attempt;
  attempt.set_job(record.job().id());
  attempt.set_number(record.attempts());
  return attempt;
}

v1::Assignment AssignmentFor(const v1::JobRecord& record, const AttemptWatch& watch,
                             const std::string& worker_id) {
  const v1::JobRecord::Attempt& attempt = record.attempt();
  const auto& workers = attempt.workers();
  const auto own = std::ranges::find(workers, worker_id, &v1::WorkerInfo::id);

  v1::Assignment assignment;
  // The workers of one host are one node to MPI, and the first of them starts all its ranks.
  std::map<std::string_view, const v1::WorkerInfo*> first_on;
  for (int rank = 0; rank < workers.size(); ++rank) {
    first_on.try_emplace(workers[rank].host(), &workers[rank]);
    if (workers[rank].id() != worker_id) continue;
    assignment.add_ranks(rank);
    if (!attempt.gpus().empty()) assignment.add_gpus(attempt.gpus(rank));
  }
  const bool spans_hosts = first_on.size() > 1;
  if (spans_hosts) {
    assignment.set_launching_host(absl::StrCat(workers[0].host(), " (", workers[0].address(), ")"));
  }
  if (workers[0].id() == worker_id) {
    for (const v1::WorkerInfo& worker : workers) {
      v1::Assignment::Seat& seat = *assignment.add_seats();
      seat.set_lease_address(worker.lease_address());
      if (spans_hosts) seat.set_address(first_on[worker.host()]->address());
    }
  } else if (const v1::Daemon* daemon = watch.DaemonFor(own->address());
             daemon && first_on[own->host()] == &*own) {
    *assignment.mutable_daemon() = *daemon;
  }
  assignment.mutable_guidance()->set_checkpoint_requests(attempt.checkpoint_requests());
  assignment.mutable_guidance()->set_stop(!attempt.stop_reason().empty());
  return assignment;
}

v1::Task TaskOf(const v1::JobRecord& record) {
  v1::Task task;
  *task.mutable_attempt() = LatestAttempt(record);
  *task.mutable_spec() = record.job().spec();
  task.set_directory(job_files::AttemptDirectory(record.job().directory(), record.attempts()));
  v1::FileAccess& access = *task.mutable_access() = record.access();
  access.add_writable(task.directory());
  if (record.has_train()) {
    *task.mutable_train() = record.train();
    access.add_readable(record.train().data().directory());
    if (!record.train().checkpoint().empty()) access.add_readable(record.train().checkpoint());
  } else {
    task.mutable_prepare()->set_cache_directory(record.cache_directory());
    task.mutable_prepare()->set_cache_limit(record.cache_limit());
    access.add_writable(record.cache_directory());
  }
  return task;
}

}  // namespace gradmesh::coordinator
