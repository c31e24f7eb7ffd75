#ifndef GRADMESH_WORKER_LEASE_RANK_REPORTER_H_
#define GRADMESH_WORKER_LEASE_RANK_REPORTER_H_

#include <cstdint>
#include <string_view>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh {

// The interface through which a running rank reports metrics, checkpoints and progress, and learns
// of requests to save or stop. No call waits for the network, and all are thread-safe.
class RankReporter {
 public:
  virtual ~RankReporter() = default;

  virtual void Report(const v1::Record& record) = 0;
  // Report a checkpoint's shard only after all the records up to its step.
  virtual void Report(const v1::SavedShard& shard) = 0;
  virtual void Report(const v1::RankActivity& activity) = 0;
  virtual void Report(const v1::ReadProgress& progress) = 0;
  virtual void SetPhase(v1::RankStatus::Phase phase, int64_t step) = 0;
  virtual void Warn(std::string_view warning) = 0;

  // Returns the coordinator's latest requests.
  virtual v1::Guidance guidance() const = 0;
};

}  // namespace gradmesh

#endif  // GRADMESH_WORKER_LEASE_RANK_REPORTER_H_
