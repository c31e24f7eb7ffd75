// The HTTP endpoint that Prometheus scrapes.

#ifndef GRADMESH_COMMON_SYSTEM_METRICS_METRICS_SERVER_H_
#define GRADMESH_COMMON_SYSTEM_METRICS_METRICS_SERVER_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "common/system/metrics/samples.h"
#include "common/system/rpc/endpoint.h"

namespace httplib {
class Server;
}

namespace gradmesh {

// Serves /metrics, and optionally /targets, from its own threads until it is destroyed. The
// callbacks run on those threads, possibly several at once.
class MetricsServer {
 public:
  struct Options {
    std::string address;
    // With TLS files the server uses HTTPS, and accepts only clients whose certificate the CA has
    // signed.
    TlsFiles tls;
    // If true, plain HTTP is allowed on addresses other than loopback. If false, plain HTTP gives
    // the names of jobs only to this process's Unix user and to root.
    bool insecure = false;
    std::function<void(Samples&)> collect;
    // If set, this returns the JSON for Prometheus's HTTP service discovery at /targets.
    std::function<std::string()> targets;
  };

  // Returns null if the address is "off".
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const Options& options);
  ~MetricsServer();

  // Returns the address, with the port that was chosen if 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  MetricsServer(std::unique_ptr<httplib::Server> server, std::string address);

  const std::unique_ptr<httplib::Server> server_;
  const std::string address_;
  std::jthread thread_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_METRICS_METRICS_SERVER_H_
