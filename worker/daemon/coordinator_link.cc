#include "worker/daemon/coordinator_link.h"

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/rpc/rpc.h"
#include "common/system/security/socket_owner.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kHeartbeatInterval = absl::Milliseconds(500);
constexpr absl::Duration kCallTimeout = absl::Seconds(10);
// A task holds a Program, which may take a while on a slow network.
constexpr absl::Duration kTaskTimeout = absl::Minutes(1);
constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

constexpr std::string_view kOtherStorage =
    "the worker still runs jobs on a storage with another storage.id. Start the coordinator on "
    "that storage, or restart the worker to stop those jobs";

}  // namespace

CoordinatorLink::CoordinatorLink(const Endpoint& endpoint, std::optional<Interface> interface,
                                 Supervisor& supervisor)
    : endpoint_(endpoint),
      interface_(std::move(interface)),
      supervisor_(supervisor),
      channel_(Connect(endpoint)),
      stub_(v1::Cluster::NewStub(channel_)),
      reporter_([this](const std::stop_token& stop) { ReportLoop(stop); }),
      fetcher_([this](const std::stop_token& stop) { AssignmentsLoop(stop); }) {}

CoordinatorLink::~CoordinatorLink() {
  reporter_ = {};
  grpc::ClientContext context;
  SetTimeout(context, absl::Seconds(1));
  v1::ReportReceipt receipt;
  if (refusal().ok() && CheckCoordinatorUser(endpoint_).ok()) {
    static_cast<void>(stub_->Report(&context, NextReport(absl::ZeroDuration()), &receipt));
  }
}

absl::Status CoordinatorLink::Call(const std::stop_token& stop, absl::Duration timeout,
                                   absl::FunctionRef<grpc::Status(grpc::ClientContext*)> call) {
  grpc::ClientContext context;
  SetTimeout(context, timeout);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  // The second check covers a call that has waited while the address changed hands. Neither is a
  // refusal, since the worker must still be there when its own coordinator is back.
  const auto check_user = [&] {
    const absl::Status user = CheckCoordinatorUser(endpoint_);
    return user.ok() ? user : absl::UnavailableError(user.message());
  };
  absl::Status status = check_user();
  if (status.ok()) status = FromGrpc(call(&context));
  if (status.ok()) status = check_user();
  if (!status.ok() && !stop.stop_requested()) absl::SleepFor(kRetryPause);
  return status;
}

v1::WorkerReport CoordinatorLink::NextReport(absl::Duration timeout) {
  v1::WorkerReport report = supervisor_.AwaitReport(timeout);
  v1::WorkerInfo::Storage& storage = *report.mutable_worker()->mutable_storage() = storage_.Seen();
  if (has_other_storage_) {
    storage.set_path(storage_path_);
    storage.set_error(kOtherStorage);
  }
  return report;
}

void CoordinatorLink::ReportLoop(const std::stop_token& stop) {
  std::optional<std::string> last_error;
  for (absl::Duration wait = kHeartbeatInterval; !stop.stop_requested();) {
    const v1::WorkerReport report = NextReport(std::exchange(wait, kHeartbeatInterval));
    if (report.leaving()) return;
    v1::ReportReceipt receipt;
    const absl::Status status = Call(stop, kCallTimeout, [&](grpc::ClientContext* context) {
      // The call fails at once while disconnected, because a report that waited would be stale.
      return stub_->Report(context, report, &receipt);
    });
    if (absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status) ||
        absl::IsPermissionDenied(status)) {
      refusal_ =
          Annotate("the coordinator at " + endpoint_.address + " refuses this worker", status);
      return is_refused_.Notify();
    }
    if (status.ok() && FollowStorage(receipt)) {
      wait = absl::ZeroDuration();
      continue;
    }
    if (status.ok()) {
      supervisor_.Acknowledge(receipt);
    } else {
      wait = kRetryPause;
    }
    if (stop.stop_requested() || std::exchange(last_error, status.message()) == status.message()) {
      continue;
    }
    if (status.ok()) {
      LOG(INFO) << "joined the coordinator at " << endpoint_.address;
    } else {
      LOG(WARNING) << "cannot join the coordinator at " << endpoint_.address
                   << ", and will keep trying: " << Printable(status.message());
    }
  }
}

bool CoordinatorLink::FollowStorage(const v1::ReportReceipt& receipt) {
  const bool must_look = !receipt.storage().empty();
  if (must_look) {
    storage_path_ = receipt.storage();
    // The coordinator has answered, so its name resolves and there is a route to it.
    supervisor_.SetInterface(interface_ ? *interface_ : InterfaceTowards(endpoint_.address));
  }
  // A coordinator that has started on a bare mount point knows no job. It sends no assignments to a
  // worker that reports another id, so keeping the old id keeps the ranks training.
  const std::string joined = storage_.Seen().token();
  const bool is_other =
      !joined.empty() && joined != receipt.storage_id() && supervisor_.HasAttempts();
  if (has_other_storage_.exchange(is_other) != is_other && is_other) {
    LOG(WARNING) << "not obeying the coordinator at " << endpoint_.address << ": " << kOtherStorage;
  }
  if (!is_other) storage_.Watch(storage_path_, receipt.storage_id(), kHeartbeatInterval);
  return must_look;
}

void CoordinatorLink::AssignmentsLoop(const std::stop_token& stop) {
  v1::AwaitAssignmentsRequest request;
  request.set_worker_id(supervisor_.info().id());
  std::string last_error;
  while (!stop.stop_requested()) {
    v1::AssignmentSet assigned;
    absl::Status status = Call(stop, kCallTimeout, [&](grpc::ClientContext* context) {
      context->set_wait_for_ready(true);
      return stub_->AwaitAssignments(context, request, &assigned);
    });
    if (status.ok() && assigned.revision() != request.known_revision()) {
      status = Apply(assigned, stop);
      // After an error the worker runs what no revision describes, so it asks for any.
      request.set_known_revision(status.ok() ? assigned.revision() : ~assigned.revision());
    }
    // ReportLoop tells of a coordinator that is away, and NOT_FOUND only means an attempt's end.
    const bool is_news = std::exchange(last_error, status.message()) != status.message();
    LOG_IF(WARNING, is_news && !status.ok() && !absl::IsNotFound(status) && !IsDisconnected() &&
                        !stop.stop_requested())
        << "cannot get this worker's assignments from " << endpoint_.address
        << ", and will keep trying: " << Printable(status.message());
  }
}

absl::Status CoordinatorLink::Apply(const v1::AssignmentSet& assigned,
                                    const std::stop_token& stop) {
  absl::Status first_error;
  for (v1::Assignment& assignment : supervisor_.ApplyAssignments(assigned)) {
    const v1::AttemptId attempt = assignment.task().attempt();
    const absl::Status status = Call(stop, kTaskTimeout, [&](grpc::ClientContext* context) {
      return stub_->GetTask(context, attempt, assignment.mutable_task());
    });
    if (status.ok()) supervisor_.Start(std::move(assignment));
    first_error.Update(Annotate(absl::StrCat("the task of job ", attempt.job()), status));
  }
  return first_error;
}

}  // namespace gradmesh::worker
