#ifndef GRADMESH_COORDINATOR_MONITORING_EXPORTER_H_
#define GRADMESH_COORDINATOR_MONITORING_EXPORTER_H_

#include <string>

#include "common/system/metrics/samples.h"
#include "coordinator/state_machine.h"

// These functions give Prometheus the coordinator's metrics, which docs/monitoring.md lists. They
// read only memory, and run under the Engine's lock.
namespace gradmesh::coordinator {

// A job's series stay for `linger` after its end.
void CollectMetrics(const StateMachine& state, absl::Time now, absl::Duration linger,
                    Samples& samples);

// Returns the workers' metrics addresses, in the JSON of Prometheus's HTTP service discovery.
std::string ListTargets(const StateMachine& state);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_MONITORING_EXPORTER_H_
