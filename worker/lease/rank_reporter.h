#ifndef GRADMESH_WORKER_LEASE_RANK_REPORTER_H_
#define GRADMESH_WORKER_LEASE_RANK_REPORTER_H_

#include <cstdint>
#include <string_view>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh {

// Whom a rank answers to while it works. No call waits. Thread-safe.
class RankReporter {
 public:
  virtual ~RankReporter() = default;

  virtual void Report(const v1::Record& record) = 0;
  // After all the records up to its step.
  virtual void Report(const v1::SavedShard& shard) = 0;
  virtual void Report(const v1::RankActivity& activity) = 0;
  virtual void Report(const v1::ReadProgress& progress) = 0;
  virtual void SetPhase(v1::RankStatus::Phase phase, int64_t step) = 0;
  virtual void Warn(std::string_view warning) = 0;

  virtual v1::Guidance guidance() const = 0;
};

}  // namespace gradmesh

#endif  // GRADMESH_WORKER_LEASE_RANK_REPORTER_H_
