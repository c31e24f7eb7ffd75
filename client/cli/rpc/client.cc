#include "client/cli/rpc/client.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/system/rpc/rpc.h"
#include "common/system/security/socket_owner.h"

namespace gradmesh::cli {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(30);
constexpr absl::Duration kLongestRestart = absl::Minutes(1);
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);

bool IsOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace

Client::Client(const Endpoint& endpoint)
    : endpoint_(endpoint), stub_(v1::Coordinator::NewStub(Connect(endpoint))) {}

absl::StatusOr<Client> Client::For(const EndpointFlags& flags) {
  GM_ASSIGN_OR_RETURN(const Endpoint endpoint, ReadEndpoint(flags));
  return Client(endpoint);
}

absl::StatusOr<v1::Job> Client::PollJob(int64_t id) const {
  v1::GetJobRequest request;
  request.set_id(id);
  return CallWithRetries(&Api::GetJob, request);
}

absl::StatusOr<int64_t> Client::ReadFile(
    int64_t id, const std::string& name, int64_t offset,
    absl::FunctionRef<absl::Status(std::string_view)> take) const {
  v1::ReadJobFileRequest request;
  request.set_id(id);
  request.set_name(name);
  while (true) {
    request.set_offset(offset);
    GM_ASSIGN_OR_RETURN(const v1::ReadJobFileResponse part,
                        CallWithRetries(&Api::ReadJobFile, request));
    GM_RETURN_IF_ERROR(take(part.data()));
    offset += std::ssize(part.data());
    if (part.data().empty() || offset >= part.size()) return part.size();
  }
}

absl::StatusOr<v1::Job> Client::Watch(int64_t id, absl::FunctionRef<void(const v1::Job&)> show,
                                      absl::FunctionRef<absl::Status()> interruption) const {
  v1::WatchJobRequest request;
  request.set_id(id);
  // A job keeps training while its coordinator restarts, so a broken stream is opened again.
  for (absl::Time last_heard = absl::Now();; absl::SleepFor(kRetryPause)) {
    grpc::ClientContext context;
    absl::Notification done;
    absl::Status interrupted;
    std::jthread poller([&] {
      while (interrupted.ok() && !done.WaitForNotificationWithTimeout(absl::Milliseconds(20))) {
        interrupted = interruption();
      }
      if (!interrupted.ok()) context.TryCancel();
    });
    v1::Job job;
    absl::Status status = Explain(ToGrpc(CheckCoordinatorUser(endpoint_)));
    if (status.ok()) {
      const auto reader = stub_->WatchJob(&context, request);
      while (reader->Read(&job)) show(job);
      status = Explain(reader->Finish());
    }
    done.Notify();
    poller.join();
    if (status.ok()) return job;
    GM_RETURN_IF_ERROR(interrupted);
    if (job.id() != 0) last_heard = absl::Now();
    if (!absl::IsUnavailable(status) || absl::Now() - last_heard > kLongestRestart) return status;
    GM_RETURN_IF_ERROR(interruption());
  }
}

absl::Status Client::Send(absl::FunctionRef<grpc::Status(grpc::ClientContext&)> call) const {
  GM_RETURN_IF_ERROR(Explain(ToGrpc(CheckCoordinatorUser(endpoint_))));
  grpc::ClientContext context;
  SetTimeout(context, kCallTimeout);
  GM_RETURN_IF_ERROR(Explain(call(context)));
  *has_answered_ = true;
  return absl::OkStatus();
}

void Client::Retry(absl::FunctionRef<absl::Status()> call) {
  const absl::Time deadline = absl::Now() + kLongestRestart;
  while (IsOutage(call()) && absl::Now() < deadline) absl::SleepFor(kRetryPause);
}

absl::Status Client::Explain(const grpc::Status& status) const {
  absl::Status converted = FromGrpc(status);
  if (!IsOutage(converted)) return converted;
  std::string context = "the coordinator is unavailable at " + endpoint_.address;
  if (!*has_answered_) {
    context += !endpoint_.ca.empty() ? " over TLS (check --coordinator and --ca)"
                                     : " (check --coordinator, and --ca if it has TLS)";
  }
  return Annotate(context, converted);
}

}  // namespace gradmesh::cli
