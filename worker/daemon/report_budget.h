#ifndef GRADMESH_WORKER_DAEMON_REPORT_BUDGET_H_
#define GRADMESH_WORKER_DAEMON_REPORT_BUDGET_H_

#include <cstddef>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

// Leaves records, shards and outcomes out of a report. It keeps whole attempts up to `budget`
// bytes, and one more attempt, whose shards are cut down to about as many bytes again.
//
// A worker repeats all of these until they are acknowledged, and the choice varies with the
// report's sequence number, so each of them gets its turn.
void FitToBudget(v1::WorkerReport& report, size_t budget);

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_REPORT_BUDGET_H_
