#ifndef GRADMESH_TESTS_UNIT_COORDINATOR_INSTANT_ANSWERS_H_
#define GRADMESH_TESTS_UNIT_COORDINATOR_INSTANT_ANSWERS_H_

#include "coordinator/state_machine.h"

// These functions answer a StateMachine's effects at once, with the real compiler and planner.
namespace gradmesh::coordinator {

inline void Answer(StateMachine& machine, const Effects::Compile& compile) {
  const v1::JobRecord& record = machine.jobs().records().at(compile.attempt.job());
  machine.Compiled(compile, CompileJob(record, *compile.prepared, {}));
}

inline void Answer(StateMachine& machine, const Effects::Plan& plan) {
  machine.Planned(plan, PlanJob(machine.jobs().Snapshot(plan.job), plan.target, {}));
}

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_TESTS_UNIT_COORDINATOR_INSTANT_ANSWERS_H_
