#include "worker/daemon/exporter.h"

#include "absl/strings/str_cat.h"

namespace gradmesh::worker {
namespace {

void AddRank(const Labels& labels, const v1::RankActivity& activity, Samples& samples) {
  for (const auto& [phase, seconds] : {std::pair{"data", activity.data_seconds()},
                                       {"compute", activity.compute_seconds()},
                                       {"exchange", activity.exchange_seconds()},
                                       {"update", activity.update_seconds()},
                                       {"evaluation", activity.evaluation_seconds()},
                                       {"checkpoint", activity.checkpoint_seconds()}}) {
    samples.Add("rank_seconds_total", "Seconds that the rank has spent in each phase.",
                With(labels, "phase", phase), seconds);
  }
  samples.Add("rank_steps_total", "Training steps that the rank has completed.", labels,
              activity.steps());
  samples.Add("rank_sent_bytes_total", "Bytes that the rank has sent to others in its steps.",
              labels, activity.bytes_sent());
  samples.Add("rank_memory_bytes", "Resident memory of the rank's process.", labels,
              activity.memory_bytes());
  if (activity.device_memory_bytes() > 0) {
    samples.Add("rank_device_memory_bytes", "GPU memory that the rank's tensors occupy.", labels,
                activity.device_memory_bytes());
  }
}

}  // namespace

void CollectMetrics(Supervisor& supervisor, Samples& samples) {
  int busy = 0;
  supervisor.ForEachAttempt([&](const Attempt& attempt) {
    busy += attempt.slots();
    for (const v1::RankStatus& status : attempt.Statuses()) {
      if (!status.has_activity()) continue;
      AddRank({{"job_id", absl::StrCat(attempt.task().attempt().job())},
               {"job_name", attempt.task().spec().name()},
               {"rank", absl::StrCat(status.rank())}},
              status.activity(), samples);
    }
  });
  const v1::WorkerInfo& info = supervisor.info();
  for (const auto& [state, slots] :
       {std::pair{"busy", busy}, {"free", std::max(0, info.slots() - busy)}}) {
    samples.Add("worker_slots", "Busy and free slots of this worker.", {{"state", state}}, slots);
  }
  samples.Add("worker_memory_bytes", "Memory of the worker's host, or its cgroup's limit if lower.",
              {}, info.memory_bytes());
}

}  // namespace gradmesh::worker
