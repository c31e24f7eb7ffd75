#ifndef GRADMESH_COORDINATOR_JOBS_ATTEMPT_LAUNCHER_H_
#define GRADMESH_COORDINATOR_JOBS_ATTEMPT_LAUNCHER_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "coordinator/jobs/attempt_monitor.h"

namespace gradmesh::coordinator {

// Carries out the Scheduler's decisions. It takes a queued job through the rewind of its folder to
// a running attempt, which it hands to the AttemptMonitor.
//
// A rewind takes the job's folder back to its newest intact checkpoint. Every training attempt
// follows one, so a first start, a recovery, `--resume`, a pause and a resize all work alike.
class AttemptLauncher final : public Scheduler::Actions {
 public:
  AttemptLauncher(JobTable& jobs, const SaveTracker& saves, Scheduler& scheduler,
                  AttemptMonitor& monitor, Effects& effects, const absl::Time& now)
      : jobs_(jobs),
        saves_(saves),
        scheduler_(scheduler),
        monitor_(monitor),
        effects_(effects),
        now_(now) {}

  void Rewind(int64_t id) override;
  void Start(int64_t id, Allocation allocation, const std::vector<int64_t>& overtaken) override;
  void Preempt(int64_t id, const std::string& reason) override;
  void Resize(int64_t id, const std::string& reason) override;
  void Fail(int64_t id, const absl::Status& status) override;
  void Explain(int64_t id, std::string_view reason, bool logs) override;

  // Takes the answer to a rewind.
  void Rewound(int64_t id, const absl::StatusOr<RewindResult>& result);

 private:
  // Warns if the job does not get the devices that its user would expect.
  void WarnAboutDevices(const v1::JobRecord& record, const std::vector<RankPlacement>& ranks);

  JobTable& jobs_;
  const SaveTracker& saves_;
  Scheduler& scheduler_;
  AttemptMonitor& monitor_;
  Effects& effects_;
  const absl::Time& now_;
  // A job stays in here through a pause. A second rewind could otherwise run after the first had
  // let an attempt start, and remove that attempt's files.
  std::set<int64_t> rewinding_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_ATTEMPT_LAUNCHER_H_
