#ifndef GRADMESH_COORDINATOR_SCHEDULING_PLAN_CACHE_H_
#define GRADMESH_COORDINATOR_SCHEDULING_PLAN_CACHE_H_

#include <cstdint>
#include <map>
#include <stop_token>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/effects.h"
#include "coordinator/planner/planner.h"

namespace gradmesh::coordinator {

// Returns the job's spec with another number of ranks. A stated `model` axis keeps its size.
v1::JobSpec SizedTo(v1::JobSpec spec, int ranks);

// Does the work of an Effects::Plan. It is slow, so it runs on a planning thread. Returns CANCELLED
// soon after a request to stop.
absl::StatusOr<CostedPlan> PlanJob(const JobSnapshot& job, const PlanTarget& target,
                                   const std::stop_token& stop);

// The planner's answers for each job, which let the scheduler decide without ever waiting for it.
//
// A plan depends only on the job and its PlanTarget, not on which workers are free. An answer
// therefore stays true however late it arrives, and a job that does not fit a target is not planned
// for that target again. Each job has at most one request under way.
class PlanCache {
 public:
  PlanCache(Effects& effects, const absl::Time& now) : effects_(effects), now_(now) {}

  // Returns the plan, or the reason why there is none. Returns null if the answer is not known yet,
  // and then requests it, unless another request of the job is under way.
  const absl::StatusOr<CostedPlan>* FindOrRequest(int64_t job, const PlanTarget& target);
  // Takes the planner's answer. The answer to a cancelled request is ignored.
  void Insert(const Effects::Plan& request, absl::StatusOr<CostedPlan> result);

  // Returns when the job's open request was made; InfiniteFuture if it has none.
  absl::Time PendingSince(int64_t job) const;
  bool IsPending(int64_t job) const { return pending_.contains(job); }

  // Stops the job's open request, if it has one.
  void Cancel(int64_t job);
  // Frees the job's plans, but remembers the targets that it does not fit.
  void DropPlans(int64_t job);
  // Forgets the job, because it has ended or will be compiled again.
  void Forget(int64_t job);

 private:
  struct Request {
    int64_t serial;
    absl::Time since;
  };

  Effects& effects_;
  const absl::Time& now_;
  int64_t last_serial_ = 0;
  std::map<int64_t, Request> pending_;
  std::map<int64_t, std::map<PlanTarget, absl::StatusOr<CostedPlan>>> answers_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_PLAN_CACHE_H_
