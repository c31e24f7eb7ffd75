#include "worker/daemon/lease_service.h"

namespace gradmesh::worker {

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
    // A failed rank stays alive until the attempt ends. Otherwise its peers would fail too, and
    // their errors could hide the first cause.
    if (message.outcome().has_failure()) supervisor_.AwaitTermination(hello.attempt());
    if (message.has_outcome()) return grpc::Status::OK;
  }
  supervisor_.Detach(hello);
  return grpc::Status::CANCELLED;
}

grpc::Status LeaseService::StartDaemon(grpc::ServerContext* /*context*/,
                                       const v1::StartDaemonRequest* request,
                                       v1::StartDaemonResponse* /*response*/) {
  supervisor_.RequestDaemon(*request);
  supervisor_.AwaitTermination(request->attempt());
  return grpc::Status::OK;
}

LeaseServer::~LeaseServer() {
  for (const RunningServer& each : servers_) each.server->Shutdown(absl::ToChronoTime(absl::Now()));
}

absl::Status LeaseServer::Listen() {
  absl::StatusOr<RunningServer> running =
      Serve(supervisor_.info().lease_address(), {&services_.emplace_back(supervisor_)});
  if (!running.ok()) {
    services_.pop_back();
    return running.status();
  }
  servers_.push_back(*std::move(running));
  return absl::OkStatus();
}

}  // namespace gradmesh::worker
