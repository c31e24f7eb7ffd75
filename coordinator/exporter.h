#ifndef GRADMESH_COORDINATOR_EXPORTER_H_
#define GRADMESH_COORDINATOR_EXPORTER_H_

#include <string>

#include "common/system/metrics/samples.h"
#include "coordinator/state_machine.h"

// What the coordinator tells Prometheus; see docs/monitoring.md.
namespace gradmesh::coordinator {

// A job's series stay for `linger` after its end.
void CollectMetrics(const StateMachine& state, absl::Time now, absl::Duration linger,
                    Samples& samples);

// The workers, in the JSON of HTTP service discovery.
std::string ListTargets(const StateMachine& state);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EXPORTER_H_
