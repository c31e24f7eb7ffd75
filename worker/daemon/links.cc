#include "worker/daemon/links.h"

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

constexpr absl::Duration kHeartbeat = absl::Milliseconds(500);
constexpr absl::Duration kCallTimeout = absl::Seconds(10);
constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

// A request to stop ends the call.
template <typename Call>
grpc::Status CallUntilStopped(const std::stop_token& stop, Call call) {
  grpc::ClientContext context;
  SetTimeout(context, kCallTimeout);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  grpc::Status status = call(&context);
  if (!status.ok() && !stop.stop_requested()) absl::SleepFor(kRetryPause);
  return status;
}

v1::WorkerInfo::Storage LookAt(const std::string& storage) {
  v1::WorkerInfo::Storage seen;
  seen.set_path(storage);
  seen.set_free_bytes(FreeBytes(storage));
  const absl::StatusOr<std::string> token =
      ReadFile(LocalFileSystem(), JoinPath(storage, job_files::kStorageToken), /*limit=*/100);
  seen.set_token(Printable(token.value_or("")));
  seen.set_error(Printable(token.status().message()));
  if (token.ok() && access(storage.c_str(), W_OK) != 0) {
    seen.set_error(absl::StrCat("it cannot write there: ", std::strerror(errno)));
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
      reporter_([this](const std::stop_token& stop) { KeepReporting(stop); }),
      fetcher_([this](const std::stop_token& stop) { KeepFetchingOrders(stop); }) {}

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

void CoordinatorLink::KeepReporting(const std::stop_token& stop) {
  std::optional<std::string> trouble;
  for (absl::Duration wait = kHeartbeat; !stop.stop_requested();) {
    const v1::WorkerReport report = NextReport(std::exchange(wait, kHeartbeat));
    if (report.leaving()) return;
    v1::ReportReceipt receipt;
    const absl::Status status = FromGrpc(CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      // It does not wait for the coordinator to come back, by when the report would be stale.
      return stub_->Report(context, report, &receipt);
    }));
    if (absl::IsFailedPrecondition(status) || absl::IsUnauthenticated(status) ||
        absl::IsPermissionDenied(status)) {
      refusal_ = Annotate("the coordinator at " + address_ + " refuses this worker", status);
      return is_refused_.Notify();
    }
    if (!receipt.storage().empty()) {
      // Only now is it sure that the coordinator's name resolves, and that there is a way there.
      supervisor_.SetInterface(interface_ ? *interface_ : InterfaceTowards(address_));
      storage_ = LookAt(receipt.storage());
      wait = absl::ZeroDuration();
      continue;
    }
    if (status.ok()) {
      supervisor_.Acknowledge(receipt);
    } else {
      wait = kRetryPause;
    }
    if (stop.stop_requested() || std::exchange(trouble, status.message()) == status.message()) {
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

void CoordinatorLink::KeepFetchingOrders(const std::stop_token& stop) {
  v1::AwaitOrdersRequest request;
  request.set_worker_id(supervisor_.info().id());
  while (!stop.stop_requested()) {
    v1::Orders orders;
    const grpc::Status status = CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      context->set_wait_for_ready(true);
      return stub_->AwaitOrders(context, request, &orders);
    });
    if (!status.ok() || orders.revision() == request.known_revision()) continue;
    supervisor_.Obey(orders);
    request.set_known_revision(orders.revision());
  }
}

grpc::Status LeaseService::Hold(
    grpc::ServerContext* /*context*/,
    grpc::ServerReaderWriter<v1::WorkerMessage, v1::RankMessage>* stream) {
  v1::RankMessage message;
  if (!stream->Read(&message)) return grpc::Status::CANCELLED;
  const v1::RankMessage::Hello hello = message.hello();
  absl::StatusOr<v1::WorkerMessage> answer = supervisor_.Attach(hello);
  if (!answer.ok()) return ToGrpc(answer.status());
  stream->Write(*answer);
  answer->clear_task();
  while (stream->Read(&message)) {
    const v1::Guidance guidance = supervisor_.Receive(hello, message);
    if (guidance.SerializeAsString() != answer->guidance().SerializeAsString()) {
      *answer->mutable_guidance() = guidance;
      stream->Write(*answer);
    }
    if (message.outcome().has_failure()) supervisor_.AwaitRetired(hello.attempt());
    if (message.has_outcome()) return grpc::Status::OK;
  }
  supervisor_.Detach(hello);
  return grpc::Status::CANCELLED;
}

grpc::Status LeaseService::StartDaemon(grpc::ServerContext* /*context*/,
                                       const v1::StartDaemonRequest* request,
                                       v1::StartDaemonResponse* /*response*/) {
  supervisor_.AskFor(*request);
  supervisor_.AwaitRetired(request->attempt());
  return grpc::Status::OK;
}

}  // namespace gradmesh::worker
