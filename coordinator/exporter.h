#ifndef GRADMESH_COORDINATOR_EXPORTER_H_
#define GRADMESH_COORDINATOR_EXPORTER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/coordinator.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"

namespace gradmesh::coordinator {

// Serves /metrics to Prometheus. Series are made from the state at each scrape, so none goes stale.
class Exporter {
 public:
  static absl::StatusOr<std::unique_ptr<Exporter>> Start(const std::string& address,
                                                         const Coordinator& coordinator);

  // With the port that was chosen, if 0 was asked for.
  const std::string& address() const { return address_; }

 private:
  Exporter(const std::string& address, const Coordinator& coordinator);

  const std::shared_ptr<prometheus::Collectable> collector_;
  prometheus::Exposer exposer_;
  std::string address_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EXPORTER_H_
