#ifndef GRADMESH_WORKER_DAEMON_EXPORTER_H_
#define GRADMESH_WORKER_DAEMON_EXPORTER_H_

#include "common/system/metrics/samples.h"
#include "worker/daemon/supervisor.h"

namespace gradmesh::worker {

// A worker's series for Prometheus; see docs/monitoring.md.
void CollectMetrics(Supervisor& supervisor, Samples& samples);

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_EXPORTER_H_
