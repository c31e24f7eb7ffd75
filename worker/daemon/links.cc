#include "worker/daemon/links.h"

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/text.h"
#include "common/rpc/rpc.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(500);
constexpr absl::Duration kCallTimeout = absl::Seconds(10);
constexpr absl::Duration kRetryPause = absl::Milliseconds(50);

// Waits for the coordinator to be reachable, but not past a request to stop.
template <typename Call>
grpc::Status CallUntilStopped(const std::stop_token& stop, Call call) {
  grpc::ClientContext context;
  SetTimeout(context, kCallTimeout);
  context.set_wait_for_ready(true);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  grpc::Status status = call(&context);
  if (!status.ok() && !stop.stop_requested()) absl::SleepFor(kRetryPause);
  return status;
}

}  // namespace

CoordinatorLink::CoordinatorLink(std::string address, Supervisor& supervisor)
    : address_(std::move(address)),
      supervisor_(supervisor),
      stub_(v1::Cluster::NewStub(Connect(address_))),
      reporter_([this](const std::stop_token& stop) { KeepReporting(stop); }),
      fetcher_([this](const std::stop_token& stop) { KeepFetchingOrders(stop); }) {}

CoordinatorLink::~CoordinatorLink() {
  reporter_ = {};
  grpc::ClientContext context;
  SetTimeout(context, absl::Seconds(1));
  v1::ReportReceipt receipt;
  static_cast<void>(
      stub_->Report(&context, supervisor_.AwaitReport(absl::ZeroDuration()), &receipt));
}

void CoordinatorLink::KeepReporting(const std::stop_token& stop) {
  std::optional<bool> was_reachable;
  while (!stop.stop_requested()) {
    const v1::WorkerReport report = supervisor_.AwaitReport(kHeartbeat);
    if (report.leaving()) return;
    v1::ReportReceipt receipt;
    const grpc::Status status = CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      return stub_->Report(context, report, &receipt);
    });
    if (status.ok()) supervisor_.Acknowledge(receipt);
    if (stop.stop_requested() || std::exchange(was_reachable, status.ok()) == status.ok()) continue;
    if (status.ok()) {
      LOG(INFO) << "joined the coordinator at " << address_;
    } else {
      LOG(WARNING) << "cannot reach the coordinator at " << address_
                   << ", and will keep trying: " << Printable(status.error_message());
    }
  }
}

void CoordinatorLink::KeepFetchingOrders(const std::stop_token& stop) {
  v1::AwaitOrdersRequest request;
  request.set_worker_id(supervisor_.info().id());
  while (!stop.stop_requested()) {
    v1::Orders orders;
    const grpc::Status status = CallUntilStopped(stop, [&](grpc::ClientContext* context) {
      return stub_->AwaitOrders(context, request, &orders);
    });
    if (!status.ok() || orders.revision() == request.known_revision()) continue;
    supervisor_.Obey(orders);
    request.set_known_revision(orders.revision());
  }
}

grpc::Status LeaseService::Hold(grpc::ServerContext* /*context*/,
                                grpc::ServerReaderWriter<v1::Task, v1::RankMessage>* stream) {
  v1::RankMessage message;
  if (!stream->Read(&message)) return grpc::Status::CANCELLED;
  const v1::RankMessage::Hello hello = message.hello();
  const absl::StatusOr<v1::Task> task = supervisor_.Attach(hello);
  if (!task.ok()) return ToGrpc(task.status());
  stream->Write(*task);
  while (stream->Read(&message)) {
    supervisor_.Receive(hello, message);
    if (message.outcome().has_failure()) supervisor_.AwaitRetired(hello);
    if (message.has_outcome()) return grpc::Status::OK;
  }
  supervisor_.Detach(hello);
  return grpc::Status::CANCELLED;
}

}  // namespace gradmesh::worker
