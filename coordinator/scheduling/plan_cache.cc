#include "coordinator/scheduling/plan_cache.h"

#include <utility>

namespace gradmesh::coordinator {

v1::JobSpec SizedTo(v1::JobSpec spec, int ranks) {
  spec.mutable_resources()->set_ranks(ranks);
  if (spec.layout().has_mesh()) {
    spec.mutable_layout()->mutable_mesh()->set_data(ranks / spec.layout().mesh().model());
  }
  return spec;
}

absl::StatusOr<CostedPlan> PlanJob(const JobSnapshot& job, const PlanTarget& target,
                                   const std::stop_token& stop) {
  return MakePlan(SizedTo(job.record.job().spec(), target.ranks), job.record.train().data(),
                  *job.program,
                  {.threads_per_rank = target.threads_per_rank,
                   .host_bytes = target.host_bytes,
                   .gpu_bytes = target.gpu_bytes},
                  stop);
}

const absl::StatusOr<CostedPlan>* PlanCache::FindOrRequest(int64_t job, const PlanTarget& target) {
  const auto& known = answers_[job];
  if (const auto found = known.find(target); found != known.end()) return &found->second;
  if (!IsPending(job)) {
    pending_[job] = {++last_serial_, now_};
    effects_.plans.push_back({job, last_serial_, target});
  }
  return nullptr;
}

void PlanCache::Insert(const Effects::Plan& request, absl::StatusOr<CostedPlan> result) {
  const auto found = pending_.find(request.job);
  if (found == pending_.end() || found->second.serial != request.serial) return;
  pending_.erase(found);
  answers_[request.job].emplace(request.target, std::move(result));
}

absl::Time PlanCache::PendingSince(int64_t job) const {
  const auto found = pending_.find(job);
  return found == pending_.end() ? absl::InfiniteFuture() : found->second.since;
}

void PlanCache::Cancel(int64_t job) {
  if (pending_.erase(job) > 0) effects_.StopPlanning(job);
}

void PlanCache::DropPlans(int64_t job) {
  std::erase_if(answers_[job], [](const auto& answer) { return answer.second.ok(); });
}

void PlanCache::Forget(int64_t job) {
  Cancel(job);
  answers_.erase(job);
}

}  // namespace gradmesh::coordinator
