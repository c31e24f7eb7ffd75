#include "coordinator/scheduling/slot_ledger.h"

#include <vector>

namespace gradmesh::coordinator {

void SlotLedger::Charge(const v1::JobRecord& record) {
  running_[record.job().id()] = &record;
  shares_.Take(record.job().owner(), record.attempt().workers_size(), now_);
  ++changes_;
}

void SlotLedger::Release(const v1::JobRecord& record) {
  running_.erase(record.job().id());
  shares_.Take(record.job().owner(), -record.attempt().workers_size(), now_);
  ++changes_;
}

std::vector<FreeCapacity> SlotLedger::Capacity() const {
  return Capacity([](int64_t) { return true; });
}

std::vector<FreeCapacity> SlotLedger::Capacity(absl::FunctionRef<bool(int64_t)> counts) const {
  std::vector<const v1::JobRecord*> records;
  records.reserve(running_.size());
  for (const auto& [id, record] : running_) records.push_back(record);
  return workers_.Capacity(records, now_, counts);
}

}  // namespace gradmesh::coordinator
