#include "common/system/metrics/metrics_server.h"

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/system/security/socket_owner.h"
#include "httplib.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

absl::StatusOr<std::unique_ptr<httplib::Server>> MakeServer(const MetricsServer::Options& options) {
  const TlsFiles& tls = options.tls;
  if (tls.empty()) {
    if (options.insecure || IsLocalAddress(options.address)) {
      return std::make_unique<httplib::Server>();
    }
    return BadInput(
        "other hosts could read the metrics at ", options.address,
        "; give --certificate, --key and --ca as gradmesh init does, or else --insecure");
  }
  for (const std::string* path : {&tls.certificate, &tls.key, &tls.ca}) {
    if (path->empty()) return BadInput("--certificate needs --key and --ca");
    GM_RETURN_IF_ERROR(ReadPem(*path).status());
  }
  auto server = std::make_unique<httplib::SSLServer>(tls.certificate.c_str(), tls.key.c_str(),
                                                     tls.ca.c_str());
  if (!server->is_valid()) {
    return BadInput(tls.key, " must be the key of the certificate ", tls.certificate);
  }
  return server;
}

bool IsFromOwnUserOrRoot(const httplib::Request& request) {
  const absl::StatusOr<uid_t> user =
      OwnerOfClient(absl::StrCat(request.remote_addr, ":", request.remote_port),
                    absl::StrCat(request.local_addr, ":", request.local_port));
  return user.ok() && IsOwnUserOrRoot(*user);
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const Options& options) {
  if (options.address == "off") return nullptr;
  absl::Status refusal = absl::UnavailableError(
      absl::StrCat("cannot serve metrics on ", options.address,
                   "; it must be a HOST:PORT of this host that is not in use"));
  std::string host;
  int port = 0;
  if (!RE2::FullMatch(options.address, R"(\[?([^\[\]]+)\]?:(\d{1,5}))", &host, &port) ||
      port > UINT16_MAX) {
    return refusal;
  }
  GM_ASSIGN_OR_RETURN(std::unique_ptr<httplib::Server> server, MakeServer(options));
  // By default httplib would share its port with another daemon, and wait for idle clients when it
  // stops.
  server->set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server->set_keep_alive_max_count(1);
  server->set_payload_max_length(0);
  // Prometheus usually has a Unix user of its own, so other users are not refused altogether.
  const bool hides_names = options.tls.empty() && !options.insecure;
  server->Get("/metrics", [collect = options.collect, hides_names](const httplib::Request& request,
                                                                   httplib::Response& response) {
    Samples samples;
    collect(samples);
    if (hides_names && !IsFromOwnUserOrRoot(request)) samples.RemoveLabel("job_name");
    response.set_content(std::move(samples).Format(), "text/plain; version=0.0.4; charset=utf-8");
  });
  if (options.targets) {
    server->Get("/targets",
                [targets = options.targets](const httplib::Request&, httplib::Response& response) {
                  response.set_content(targets(), "application/json");
                });
  }
  port = port == 0 ? server->bind_to_any_port(host) : server->bind_to_port(host, port) ? port : -1;
  if (port < 0) return refusal;
  return std::unique_ptr<MetricsServer>(new MetricsServer(
      std::move(server),
      absl::StrCat(options.address.substr(0, options.address.rfind(':') + 1), port)));
}

MetricsServer::MetricsServer(std::unique_ptr<httplib::Server> server, std::string address)
    : server_(std::move(server)),
      address_(std::move(address)),
      thread_([this] { server_->listen_after_bind(); }) {
  server_->wait_until_ready();
  LOG(INFO) << "serving metrics on " << address_;
}

MetricsServer::~MetricsServer() { server_->stop(); }

}  // namespace gradmesh
