#ifndef GRADMESH_COORDINATOR_SCHEDULING_PREEMPTION_H_
#define GRADMESH_COORDINATOR_SCHEDULING_PREEMPTION_H_

#include <cstdint>
#include <set>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/scheduling/slot_ledger.h"

namespace gradmesh::coordinator {

// How the job that is first in line can get its slots.
struct Preemption {
  // The slots are already being freed, so no further job needs to stop.
  bool is_under_way = false;
  // Otherwise these jobs must stop. The set is empty if no preemption would free enough.
  std::set<int64_t> victims;
  // What will be free once the victims have stopped.
  std::vector<FreeCapacity> capacity;
};

// Chooses running jobs to stop for a waiting one, among those that have a lower priority or have
// overtaken it, as their attempts or `passed_by` say. It prefers the lowest priority and then the
// youngest attempt, and spares every job that it can do without.
//
// The caller keeps `freeing_since` between calls, starting at InfiniteFuture. It records when the
// job began to wait for stopping processes to release their slots. After a minute, those that still
// have not exited are counted as stuck.
Preemption ChoosePreemption(const v1::Job& waiting, const std::set<int64_t>& passed_by,
                            const Demand& demand, const SlotLedger& ledger,
                            const std::vector<FreeCapacity>& capacity, absl::Time now,
                            absl::Time& freeing_since);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_PREEMPTION_H_
