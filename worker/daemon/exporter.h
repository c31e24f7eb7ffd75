#ifndef GRADMESH_WORKER_DAEMON_EXPORTER_H_
#define GRADMESH_WORKER_DAEMON_EXPORTER_H_

#include "common/system/metrics/samples.h"
#include "worker/daemon/supervisor.h"

namespace gradmesh::worker {

// Adds the Prometheus samples of this worker and its ranks, which docs/monitoring.md lists.
void CollectMetrics(Supervisor& supervisor, Samples& samples);

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_EXPORTER_H_
