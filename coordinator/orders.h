#ifndef GRADMESH_COORDINATOR_ORDERS_H_
#define GRADMESH_COORDINATOR_ORDERS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "coordinator/attempt_watch.h"

namespace gradmesh::coordinator {

v1::AttemptId LatestAttempt(const v1::JobRecord& record);

// One worker's part of a running attempt, without its task; nothing if it has none.
std::optional<v1::Assignment> AssignmentFor(const v1::JobRecord& record, const AttemptWatch& watch,
                                            const std::string& worker_id);

v1::Task TaskOf(const v1::JobRecord& record, const std::string& cache_directory);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_ORDERS_H_
