#ifndef GRADMESH_WORKER_DAEMON_ATTEMPT_H_
#define GRADMESH_WORKER_DAEMON_ATTEMPT_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "gradmesh/v1/cluster.pb.h"
#include "worker/daemon/launch.h"

namespace gradmesh::worker {

// One worker's part of an attempt: its processes, and what they have said. Not thread-safe.
class Attempt {
 public:
  Attempt(v1::Assignment assignment, std::string worker_name);

  const v1::Task& task() const { return assignment_.task(); }
  bool is_retired() const { return retired_at_.has_value(); }
  // Empty on the CPU.
  std::string GpuOf(int rank) const;

  // FAILED_PRECONDITION unless the attempt is waiting for this rank.
  absl::Status Attach(const v1::RankMessage::Hello& hello);
  void Receive(int rank, const v1::RankMessage& message);
  // The rank's lease has ended.
  void Detach(int rank);

  // The coordinator no longer wants the attempt.
  void Retire(absl::Time now);

  // Starts, watches and ends the launcher. Returns whether there is news for the coordinator.
  bool Supervise(const Launcher& launcher, absl::Time now);
  // Whether it is retired and has no process left.
  bool IsGone() const;

  v1::AttemptReport Report() const;
  void Acknowledge(int64_t records);
  bool has_records() const { return !is_retired() && !records_.empty(); }

 private:
  struct Rank {
    std::unique_ptr<Process> process;
    std::optional<v1::Outcome> outcome;
  };

  absl::Status Launch(const Launcher& launcher);
  void Fail(int rank, std::string_view message);

  const v1::Assignment assignment_;
  const std::string worker_name_;
  std::map<int, Rank> ranks_;
  std::vector<int> finishing_order_;
  std::deque<v1::Record> records_;
  int64_t first_record_ = 0;
  bool must_launch_;
  std::unique_ptr<Child> launcher_;
  std::optional<absl::Time> retired_at_;
  bool asked_to_end_ = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_ATTEMPT_H_
