#ifndef GRADMESH_COORDINATOR_SCHEDULING_SLOT_LEDGER_H_
#define GRADMESH_COORDINATOR_SCHEDULING_SLOT_LEDGER_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/fair_shares.h"
#include "coordinator/scheduling/worker_registry.h"

namespace gradmesh::coordinator {

// Records which running attempts hold slots, and works out from that what is free and what each
// user holds.
class SlotLedger {
 public:
  SlotLedger(const WorkerRegistry& workers, const absl::Time& now) : workers_(workers), now_(now) {}

  // Charges the slots of the record's attempt. The record must stay in place until Release.
  void Charge(const v1::JobRecord& record);
  void Release(const v1::JobRecord& record);
  // Notes that an attempt has been asked to stop, so that its slots will soon be free.
  void NoteStopRequest() { ++changes_; }

  // The revision rises whenever workers or attempts change.
  int64_t revision() const { return workers_.revision() + changes_; }
  const std::map<int64_t, const v1::JobRecord*>& running() const { return running_; }
  FairShares& shares() { return shares_; }
  const FairShares& shares() const { return shares_; }

  std::vector<FreeCapacity> Capacity() const;
  // Returns what would be free if only the jobs for which `counts` is true held anything.
  std::vector<FreeCapacity> Capacity(absl::FunctionRef<bool(int64_t)> counts) const;

 private:
  const WorkerRegistry& workers_;
  const absl::Time& now_;
  std::map<int64_t, const v1::JobRecord*> running_;
  FairShares shares_;
  int64_t changes_ = 0;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_SLOT_LEDGER_H_
