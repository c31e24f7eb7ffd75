#include "client/cli/client.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "common/base/status.h"
#include "common/rpc/rpc.h"

namespace gradmesh::cli {
namespace {

using Stub = v1::Coordinator::Stub;

constexpr absl::Duration kCallTimeout = absl::Seconds(30);

template <typename Request>
Request About(int64_t id) {
  Request request;
  request.set_id(id);
  return request;
}

}  // namespace

Client::Client(std::string address)
    : address_(std::move(address)), stub_(v1::Coordinator::NewStub(Connect(address_))) {}

template <typename Request, typename Response>
absl::StatusOr<Response> Client::Call(Method<Request, Response> method,
                                      const Request& request) const {
  grpc::ClientContext context;
  SetTimeout(context, kCallTimeout);
  Response response;
  GM_RETURN_IF_ERROR(Explain(((*stub_).*method)(&context, request, &response)));
  return response;
}

absl::StatusOr<v1::Job> Client::Submit(const v1::JobSpec& spec, bool check_only,
                                       int64_t resume_job) const {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  request.set_check_only(check_only);
  request.set_resume_job(resume_job);
  return Call(&Stub::SubmitJob, request);
}

absl::StatusOr<v1::Job> Client::Get(int64_t id) const {
  return Call(&Stub::GetJob, About<v1::GetJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::Cancel(int64_t id) const {
  return Call(&Stub::CancelJob, About<v1::CancelJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::Pause(int64_t id) const {
  return Call(&Stub::PauseJob, About<v1::PauseJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::Resume(int64_t id) const {
  return Call(&Stub::ResumeJob, About<v1::ResumeJobRequest>(id));
}

absl::StatusOr<v1::Job> Client::Checkpoint(int64_t id) const {
  return Call(&Stub::CheckpointJob, About<v1::CheckpointJobRequest>(id));
}

absl::StatusOr<v1::ListJobsResponse> Client::Jobs() const {
  v1::ListJobsRequest request;
  v1::ListJobsResponse all;
  do {
    GM_ASSIGN_OR_RETURN(const v1::ListJobsResponse page, Call(&Stub::ListJobs, request));
    all.mutable_jobs()->MergeFrom(page.jobs());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

absl::StatusOr<v1::ListWorkersResponse> Client::Workers() const {
  return Call(&Stub::ListWorkers, v1::ListWorkersRequest());
}

absl::StatusOr<std::string> Client::Log(int64_t id, std::optional<int> rank) const {
  auto request = About<v1::ReadLogRequest>(id);
  if (rank) request.set_rank(*rank);
  std::string text;
  while (true) {
    GM_ASSIGN_OR_RETURN(const v1::ReadLogResponse part, Call(&Stub::ReadLog, request));
    if (part.text().empty()) return text;
    text += part.text();
    request.set_offset(std::ssize(text));
  }
}

absl::StatusOr<v1::Job> Client::Watch(int64_t id, absl::FunctionRef<void(const v1::Job&)> show,
                                      absl::FunctionRef<absl::Status()> interruption) const {
  grpc::ClientContext context;
  absl::Notification done;
  absl::Status interrupted;
  std::jthread lookout([&] {
    while (interrupted.ok() && !done.WaitForNotificationWithTimeout(absl::Milliseconds(20))) {
      interrupted = interruption();
    }
    if (!interrupted.ok()) context.TryCancel();
  });

  v1::Job job;
  const auto reader = stub_->WatchJob(&context, About<v1::WatchJobRequest>(id));
  while (reader->Read(&job)) show(job);
  const grpc::Status status = reader->Finish();
  done.Notify();
  lookout.join();
  if (status.ok()) return job;
  return interrupted.ok() ? Explain(status) : interrupted;
}

absl::Status Client::Explain(const grpc::Status& status) const {
  absl::Status converted = FromGrpc(status);
  if (!absl::IsUnavailable(converted) && !absl::IsDeadlineExceeded(converted)) return converted;
  return Annotate(
      absl::StrCat("no service from the coordinator at ", address_, " (see --coordinator)"),
      converted);
}

}  // namespace gradmesh::cli
