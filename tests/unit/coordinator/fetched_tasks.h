#ifndef GRADMESH_TESTS_UNIT_COORDINATOR_FETCHED_TASKS_H_
#define GRADMESH_TESTS_UNIT_COORDINATOR_FETCHED_TASKS_H_

#include "coordinator/jobs/assignments.h"

namespace gradmesh::coordinator {

// Returns a worker's assignments as they are once it has fetched their tasks.
inline v1::AssignmentSet WithTasks(const Assignments& assignments, const std::string& worker_id) {
  v1::AssignmentSet assigned = assignments.AssignedTo(worker_id);
  for (v1::Assignment& each : *assigned.mutable_assignments()) {
    *each.mutable_task() = assignments.FindTask(each.task().attempt()).value().Build();
  }
  return assigned;
}

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_TESTS_UNIT_COORDINATOR_FETCHED_TASKS_H_
