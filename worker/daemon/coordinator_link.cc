#include "worker/daemon/coordinator_link.h"

#include <unistd.h>

#include <cstring>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "common/system/process/host.h"
#include "common/system/rpc/rpc.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kHeartbeatInterval = absl::Milliseconds(500);
constexpr absl::Duration kCallTimeout = absl::Seconds(10);
constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

// Makes one call, which a stop request cancels. Pauses after a failure, so that callers can loop.
template <typename Call>
grpc::Status CallUntilStopped(const std::stop_token& stop, Call call) {
  grpc::ClientContext context;
  SetTimeout(context, kCallTimeout);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  grpc::Status status = call(&context);
  if (!status.ok() && !stop.stop_requested()) absl::SleepFor(kRetryPause);
  return status;
}

v1::WorkerInfo::Storage InspectStorage(const std::string& storage) {
  v1::WorkerInfo::Storage seen;
  seen.set_path(storage);
  seen.set_free_bytes(FreeBytes(storage));
  const absl::StatusOr<std::string> token =
      ReadFile(AnyFileSystem(), JoinPath(storage, job_files::kStorageToken), /*limit=*/100);
  seen.set_token(Printable(token.value_or("")));
  seen.set_error(Printable(token.status().message()));
  if (token.ok() && !IsUrl(storage) && access(storage.c_str(), W_OK) != 0) {
    seen.set_error(absl::StrCat("the folder is not writable: ", std::strerror(errno)));
  }
  return seen;
}

}  // namespace

CoordinatorLink::CoordinatorLink(const Endpoint& endpoint, std::optional<Interface> interface,
                                 Supervisor& supervisor)
    : address_(endpoint.address),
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
  if (refusal().ok()) {
    static_cast<void>(stub_->Report(&context, NextReport(absl::ZeroDuration()), &receipt));
  }
}

v1::WorkerReport CoordinatorLink::NextReport(absl::Duration timeout) {
  v1::WorkerReport report = supervisor_.AwaitReport(timeout);
  *report.mutable_worker()->mutable_storage() = storage_;
  return report;
}

void CoordinatorLink::ReportLoop(const std::stop_token& stop) {
  std::optional<std::string> last_error;
  for (absl::Duration wait = kHeartbeatInterval; !stop.stop_requested();) {
    const v1::WorkerReport report = NextReport(std::exchange(wait, kHeartbeatInterval));
    if (report.leaving()) return;
    v1::ReportReceipt receipt;
    const absl::Status status = FromGrpc(CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      // The call fails at once while disconnected, because a report that waited would be stale.
      return stub_->Report(context, report, &receipt);
    }));
    if (absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status) ||
        absl::IsPermissionDenied(status)) {
      refusal_ = Annotate("the coordinator at " + address_ + " refuses this worker", status);
      return is_refused_.Notify();
    }
    if (!receipt.storage().empty()) {
      // The coordinator has answered, so its name resolves and there is a route to it.
      supervisor_.SetInterface(interface_ ? *interface_ : InterfaceTowards(address_));
      storage_ = InspectStorage(receipt.storage());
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
      LOG(INFO) << "joined the coordinator at " << address_;
    } else {
      LOG(WARNING) << "cannot join the coordinator at " << address_
                   << ", and will keep trying: " << Printable(status.message());
    }
  }
}

void CoordinatorLink::AssignmentsLoop(const std::stop_token& stop) {
  v1::AwaitAssignmentsRequest request;
  request.set_worker_id(supervisor_.info().id());
  while (!stop.stop_requested()) {
    v1::AssignmentSet assigned;
    const grpc::Status status = CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      context->set_wait_for_ready(true);
      return stub_->AwaitAssignments(context, request, &assigned);
    });
    if (!status.ok() || assigned.revision() == request.known_revision()) continue;
    supervisor_.ApplyAssignments(assigned);
    request.set_known_revision(assigned.revision());
  }
}

}  // namespace gradmesh::worker
