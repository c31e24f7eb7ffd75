#include "common/system/rpc/rpc.h"

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server_builder.h"

namespace gradmesh {
namespace {

// Messages can be large because a task carries a whole Program.
constexpr int kLargestMessage = 64 << 20;
constexpr int kPingMilliseconds = 10'000;

std::shared_ptr<grpc::ChannelCredentials> CredentialsFor(const Endpoint& endpoint) {
  if (endpoint.ca.empty()) return grpc::InsecureChannelCredentials();
  auto tls = grpc::SslCredentials({.pem_root_certs = endpoint.ca});
  if (endpoint.token.empty()) return tls;
  return grpc::CompositeChannelCredentials(tls, grpc::AccessTokenCredentials(endpoint.token));
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFrom(const TlsFiles& tls) {
  if (tls.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  auto& pair = options.pem_key_cert_pairs.emplace_back();
  GM_ASSIGN_OR_RETURN(pair.private_key, ReadPem(tls.key));
  GM_ASSIGN_OR_RETURN(pair.cert_chain, ReadPem(tls.certificate));
  return grpc::SslServerCredentials(options);
}

}  // namespace

std::shared_ptr<grpc::Channel> Connect(const Endpoint& endpoint) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kLargestMessage);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Pings end a stream whose server has frozen or vanished.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel(endpoint.address, CredentialsFor(endpoint), arguments);
}

absl::StatusOr<RunningServer> Serve(const std::string& address,
                                    const std::vector<grpc::Service*>& services,
                                    const TlsFiles& tls) {
  GM_ASSIGN_OR_RETURN(const auto credentials, CredentialsFrom(tls));
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(kLargestMessage);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingMilliseconds / 2);
  int port = 0;
  builder.AddListeningPort(address, credentials, &port);
  for (grpc::Service* service : services) builder.RegisterService(service);

  RunningServer running = {builder.BuildAndStart(), address};
  if (running.server == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", address, "; it must be a HOST:PORT of this host that is not in use",
        tls.empty() ? "" : ", and --key must be that of --certificate"));
  }
  if (address.ends_with(":0")) running.address.replace(address.size() - 1, 1, absl::StrCat(port));
  return running;
}

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

grpc::Status ToGrpc(const absl::Status& status) {
  const std::string field = FieldOf(status);
  return {static_cast<grpc::StatusCode>(status.code()),
          Printable(absl::StrCat(field, field.empty() ? "" : ": ", status.message()))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.error_code() == grpc::StatusCode::CANCELLED) {
    return absl::UnavailableError("the call was cut off");
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace gradmesh
