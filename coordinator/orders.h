#ifndef GRADMESH_COORDINATOR_ORDERS_H_
#define GRADMESH_COORDINATOR_ORDERS_H_

#include <cstdint>
#include <string>

#include "coordinator/attempt_watch.h"

namespace gradmesh::coordinator {

v1::AttemptId LatestAttempt(const v1::JobRecord& record);

// One worker's part of a running attempt, without its task. It must have one.
v1::Assignment AssignmentFor(const v1::JobRecord& record, const AttemptWatch& watch,
                             const std::string& worker_id);

v1::Task TaskOf(const v1::JobRecord& record);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_ORDERS_H_
