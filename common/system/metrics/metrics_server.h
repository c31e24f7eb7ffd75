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

// Serves /metrics, and perhaps /targets, to Prometheus until it goes.
class MetricsServer {
 public:
  struct Options {
    std::string address;
    // With these it serves HTTPS, to clients whose certificate the CA has signed.
    TlsFiles tls;
    // Allows plain HTTP beyond loopback.
    bool insecure = false;
    std::function<void(Samples&)> collect;
    // Gives the JSON of HTTP service discovery.
    std::function<std::string()> targets;
  };

  // Null if the address is "off".
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const Options& options);
  ~MetricsServer();

  // With the port that was chosen, if 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  MetricsServer(std::unique_ptr<httplib::Server> server, std::string address);

  const std::unique_ptr<httplib::Server> server_;
  const std::string address_;
  std::jthread thread_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_METRICS_METRICS_SERVER_H_
