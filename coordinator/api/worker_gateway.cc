#include "coordinator/api/worker_gateway.h"

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/version.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kLongestWaitForAssignments = absl::Seconds(5);

}  // namespace

absl::StatusOr<v1::ReportReceipt> WorkerGateway::Report(v1::WorkerReport report) {
  if (report.worker().version() == kVersion && report.worker().storage().path() != storage_) {
    v1::ReportReceipt receipt;
    receipt.set_storage(storage_);
    return receipt;
  }
  if (absl::Status refusal = CheckWorker(report.worker()); !refusal.ok()) {
    // Standard error may hang with the storage, and this thread takes all workers' heartbeats.
    const std::string line =
        absl::StrCat("refused ", NameOf(report.worker()), ": ", Printable(refusal.message()));
    engine_.Update([&](StateMachine& machine) { machine.Log(line); });
    return refusal;
  }
  const auto shared = std::make_shared<const v1::WorkerReport>(std::move(report));
  absl::StatusOr<v1::ReportReceipt> receipt;
  engine_.Update([&](StateMachine& machine) { receipt = machine.Report(shared); });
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

absl::Status WorkerGateway::CheckWorker(const v1::WorkerInfo& worker) const {
  if (worker.version() != kVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the worker has version ", Quoted(worker.version()), ", and the coordinator ", kVersion));
  }
  const v1::WorkerInfo::Storage& seen = worker.storage();
  if (seen.error().empty() && seen.token() == storage_token_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the worker must see the coordinator's storage at ", storage_, ", but ",
                   seen.error().empty() ? "it has another folder there" : seen.error()));
}

bool WorkerGateway::Answer(const StateMachine& machine, const std::string& worker_id,
                           Waiter& waiter, bool must) {
  const Assignments& assignments = machine.assignments();
  const bool is_new = assignments.AreStored(worker_id) &&
                      assignments.RevisionFor(worker_id) != waiter.known_revision;
  if (!is_new && !must) return false;
  SharedAssignments shared;
  shared.assigned.set_revision(waiter.known_revision);
  if (is_new) shared = assignments.AssignedTo(worker_id);
  senders_.Add(static_cast<int64_t>(absl::HashOf(worker_id)),
               [answer = std::move(waiter.answer), shared = std::move(shared)]() mutable {
                 answer(std::move(shared).Build());
               });
  return true;
}

}  // namespace gradmesh::coordinator
