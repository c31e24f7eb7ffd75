#include "coordinator/api/worker_gateway.h"

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/version.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kLongestWaitForAssignments = absl::Seconds(5);

absl::Status CheckWorkerVersion(const v1::WorkerInfo& worker) {
  if (worker.version() == kVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the worker has version ", Quoted(worker.version()), ", and the coordinator ", kVersion));
}

}  // namespace

absl::StatusOr<v1::ReportReceipt> WorkerGateway::Report(v1::WorkerReport report) {
  if (absl::Status refusal = CheckWorkerVersion(report.worker()); !refusal.ok()) {
    // Standard error may hang with the storage, and this thread takes all workers' heartbeats.
    const std::string line =
        absl::StrCat("refused ", NameOf(report.worker()), ": ", Printable(refusal.message()));
    engine_.Update([&](StateMachine& machine) { machine.Log(line); });
    return refusal;
  }
  v1::WorkerInfo::Storage& seen = *report.mutable_worker()->mutable_storage();
  if (seen.path() != storage_) {
    v1::ReportReceipt receipt;
    receipt.set_storage(storage_);
    receipt.set_storage_id(storage_token_);
    return receipt;
  }
  if (seen.token() != storage_token_) {
    // These attempts belong to the jobs of another storage, whose ids may be in use here too.
    report.clear_attempts();
    if (seen.error().empty()) {
      seen.set_error("it has another folder there, with another storage.id");
    }
  }
  const auto shared = std::make_shared<const v1::WorkerReport>(std::move(report));
  const v1::WorkerInfo& worker = shared->worker();
  const std::string fault = FaultOf(worker);
  absl::StatusOr<v1::ReportReceipt> receipt;
  engine_.Update([&](StateMachine& machine) {
    const v1::WorkerInfo* before = machine.workers().FindReported(worker.id());
    const bool is_new_fault = !fault.empty() && (before == nullptr || FaultOf(*before).empty());
    receipt = machine.Report(shared);
    if (receipt.ok() && is_new_fault) machine.Log(absl::StrCat(NameOf(worker), " ", fault));
  });
  if (receipt.ok()) receipt->set_storage_id(storage_token_);
  return receipt;
}

void WorkerGateway::NoteHangUp(const std::string& worker_id) {
  engine_.Update([&](StateMachine& machine) { machine.NoteHangUp(worker_id); });
}

void WorkerGateway::AwaitAssignments(const v1::AwaitAssignmentsRequest& request,
                                     std::function<void(v1::AssignmentSet)> answer) {
  const std::string& id = request.worker_id();
  Waiter waiter = {request.known_revision(), absl::Now() + kLongestWaitForAssignments,
                   std::move(answer)};
  const absl::MutexLock lock(mutex_);
  auto earlier = waiters_.extract(id);
  const bool is_stopping = engine_.is_stopping();
  const bool is_answered = engine_.Read([&](const StateMachine& machine) {
    if (earlier) Answer(machine, id, earlier.mapped(), /*must=*/true);
    return Answer(machine, id, waiter, /*must=*/is_stopping);
  });
  if (!is_answered) waiters_[id] = std::move(waiter);
}

void WorkerGateway::GetTask(const v1::AttemptId& attempt,
                            std::function<void(absl::StatusOr<v1::Task>)> answer) {
  absl::StatusOr<SharedTask> found = engine_.Read(
      [&](const StateMachine& machine) { return machine.assignments().FindTask(attempt); });
  task_senders_.Add(attempt.job(), [answer = std::move(answer), found = std::move(found)] {
    answer(found.ok() ? absl::StatusOr<v1::Task>(found->Build()) : found.status());
  });
}

void WorkerGateway::SendAssignments() {
  const absl::MutexLock lock(mutex_);
  const absl::Time due = engine_.is_stopping() ? absl::InfiniteFuture() : absl::Now();
  engine_.Read([&](const StateMachine& machine) {
    mutex_.AssertHeld();
    for (auto next = waiters_.begin(); next != waiters_.end();) {
      auto& [id, waiter] = *next;
      const bool is_answered = Answer(machine, id, waiter, /*must=*/waiter.deadline <= due);
      next = is_answered ? waiters_.erase(next) : std::next(next);
    }
  });
}

bool WorkerGateway::Answer(const StateMachine& machine, const std::string& worker_id,
                           Waiter& waiter, bool must) {
  const Assignments& assignments = machine.assignments();
  const v1::WorkerInfo* worker = machine.workers().FindReported(worker_id);
  // Assignments would end the ranks of a worker that has joined another storage.
  const bool is_new = worker != nullptr && worker->storage().token() == storage_token_ &&
                      assignments.AreStored(worker_id) &&
                      assignments.RevisionFor(worker_id) != waiter.known_revision;
  if (!is_new && !must) return false;
  v1::AssignmentSet assigned;
  assigned.set_revision(waiter.known_revision);
  if (is_new) assigned = assignments.AssignedTo(worker_id);
  senders_.Add(0, [answer = std::move(waiter.answer), assigned = std::move(assigned)]() mutable {
    answer(std::move(assigned));
  });
  return true;
}

}  // namespace gradmesh::coordinator
