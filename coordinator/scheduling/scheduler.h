#ifndef GRADMESH_COORDINATOR_SCHEDULING_SCHEDULER_H_
#define GRADMESH_COORDINATOR_SCHEDULING_SCHEDULER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/allocation.h"
#include "coordinator/scheduling/slot_ledger.h"

namespace gradmesh::coordinator {

// Owns the queue. It decides which job starts where, which jobs may overtake one that waits
// (backfill), which are preempted for it, and when an elastic job grows. docs/cluster.md has the
// rules. The Scheduler only reads jobs, and changes them through Actions.
//
// Before a job can train, its folder must be rewound and it must have a plan, and both answers come
// later. Meanwhile the job's slots are reserved, and the rest of the queue moves on. If an answer
// is slow, later jobs may take those slots too, as backfill that the job can preempt.
class Scheduler {
 public:
  // Carries out the Scheduler's decisions. These methods may call Enqueue and Dequeue.
  class Actions {
   public:
    virtual ~Actions() = default;

    // Asks for the job's folder to be rewound. It is called in every pass until that is done.
    virtual void Rewind(int64_t id) = 0;
    // Starts an attempt. The allocation has no plan if the attempt prepares the job's data.
    virtual void Start(int64_t id, Allocation allocation,
                       const std::vector<int64_t>& overtaken) = 0;
    virtual void Preempt(int64_t id, const std::string& reason) = 0;
    virtual void Resize(int64_t id, const std::string& reason) = 0;
    virtual void Fail(int64_t id, const absl::Status& status) = 0;
    // Tells the user why the job waits, and also writes that to its log if `logs` is set.
    virtual void Explain(int64_t id, std::string_view reason, bool logs) = 0;
  };

  struct Queued {
    const v1::JobRecord* record;
    FairShares::Ticket ticket;
    absl::Time since;
    // The job is backing off after a failure until this time.
    absl::Time not_before = absl::InfinitePast();
    // When the job began to wait for its rewind.
    absl::Time rewind_since = absl::InfiniteFuture();
    // Planning has found these out. They mean the same as in Demand.
    int64_t too_small = 0;
    int64_t rank_bytes = 0;
    // Planning has shown that this elastic job does not fit on this many ranks.
    int too_few = 0;
    // The fingerprint of the last free capacity in which the job did not fit.
    uint64_t refused_capacity = 0;
    // ChoosePreemption keeps this time.
    absl::Time freeing_since = absl::InfiniteFuture();
    // These later jobs have started while this one's slots were reserved. They must yield if the
    // plan turns out to need their workers or their memory.
    std::set<int64_t> passed_by;
    // The job's latest reservation had this many ranks.
    int reserved_ranks = 0;
    // An elastic job that has lent its reservation to backfill takes this many ranks back, if it
    // can.
    int lent_ranks = 0;
    bool has_logged_reason = false;
    // What the job asked for when it was last told to wait behind others.
    std::optional<Demand> deferred;
  };

  // If `has_one_worker`, no second worker will ever join, so a job fails if it does not fit the
  // first, or if that worker reports a fault.
  Scheduler(const WorkerRegistry& workers, SlotLedger& ledger, PlanCache& plans,
            const absl::Time& now, bool has_one_worker)
      : workers_(workers),
        ledger_(ledger),
        plans_(plans),
        now_(now),
        has_one_worker_(has_one_worker) {}

  // Queues a job, unless it is queued. The record must stay in place until Dequeue.
  void Enqueue(const v1::JobRecord& record);
  // Takes a job out of the queue, if it is there, and stops its planning.
  void Dequeue(int64_t id);
  // Forgets what the planner has said about a job that has ended or will be compiled again.
  void ForgetPlans(int64_t id) { plans_.Forget(id); }
  // Puts a queued job that has lost its slots ahead of the others of its priority.
  void MarkReturning(int64_t id);
  // Returns whether the record's attempt has started ahead of a job that is still queued.
  bool HasOvertakenAWaitingJob(const v1::JobRecord& record) const;
  // Keeps a job from starting for a while, if it is queued. Other jobs pass it meanwhile.
  void Delay(int64_t id, absl::Duration pause);
  // Leaves `gap` out of every delay.
  void Postpone(absl::Duration gap);

  // Makes one pass over the queue. Returns whether more jobs could start in another pass at once.
  bool Schedule(Actions& actions);

  const std::map<int64_t, Queued>& queued() const { return queued_; }

 private:
  // The free capacity, and what has been found not to fit it. On a large cluster these take
  // milliseconds to compute, so they are kept while nothing changes.
  struct CapacitySnapshot {
    int64_t revision = -1;
    absl::Time time;
    std::vector<FreeCapacity> capacity;
    bool has_gpus = false;
    std::map<Demand, Placement> refusals;
    // For each job that was first in line, whether slots are being freed for it.
    std::map<int64_t, bool> makes_room;
  };

  // What one pass over the queue has seen so far.
  struct Pass {
    Actions& actions;
    int starts = 0;
    bool has_more_to_start = false;
    // The waiting jobs that a job overtakes if it starts now.
    std::vector<int64_t> blocked;
    // For each kind of device, the job that is first in line for busy slots.
    std::map<v1::DeviceType, int64_t> first;
    // A job that is about to start, and that no other may pass; 0 if there is none.
    int64_t imminent = 0;
    // The jobs that wait for a rewind or a plan, each with the number of slots reserved for it.
    std::vector<std::pair<const v1::Job*, int>> reservations;
    // For each user, the first job that waits for their quota.
    std::map<const FairShares::User*, int64_t> over_quota;
    // For each user, how much of their quota is kept for their first job that waits for slots.
    std::map<const FairShares::User*, int> kept;
    // For each user, how much more is kept for their jobs that have lent their reservations.
    std::map<const FairShares::User*, int> lent;
  };

  // The state of a running elastic job that could have more ranks.
  struct Growth {
    int attempt = 0;
    std::optional<absl::Time> possible_since;
    uint64_t refused_capacity = 0;
  };

  void RequestRewinds(Actions& actions);
  // Returns whether the job is far back in line, and would only be told again to wait.
  bool StillWaits(const Queued& queued, const FairShares::User& owner, const Pass& pass) const;
  // Starts the job, fails it, or explains why it waits. `queued` may be gone afterwards.
  void Consider(Queued& queued, const FairShares::User& owner, Pass& pass);
  // Returns whether the job's rewind or plan is overdue, and if so lets later jobs overtake it.
  bool StepAsideIfSlow(Queued& queued, const FairShares::User& owner, Pass& pass);
  // Returns the job's demand within its owner's quota, or nullopt if it must wait for that quota.
  std::optional<Demand> DemandWithinQuota(Queued& queued, const FairShares::User& owner,
                                          Pass& pass);
  Demand DemandWithin(const v1::JobRecord& record, int most_ranks) const;
  absl::Status CheckCanEverRun(const v1::JobRecord& record) const;
  const Placement& PlacementOf(const Demand& demand, Placement& scratch);
  // Returns whether the job should wait for the processes of its last attempt to exit, because they
  // hold its last GPUs, or slots that would give it more than `ranks`.
  bool AwaitsOwnProcesses(const Queued& queued, const Demand& demand, int64_t ranks) const;
  // Returns nullopt if the job waits for a plan, has learnt what memory it must wait for, or has
  // failed. In the last case `queued` is gone.
  std::optional<Allocation> TryAllocate(Queued& queued, Demand demand,
                                        const std::vector<FreeCapacity>& capacity, Pass& pass);
  void Start(const v1::JobRecord& record, Allocation allocation, Pass& pass);
  // Keeps the slots that the job would get from the later jobs of this pass.
  void Reserve(Queued& queued, const Demand& demand, Pass& pass);
  void WaitForSlots(Queued& queued, const Demand& demand, std::string_view need, Pass& pass);
  // Preempts jobs if that lets this one start. Returns whether its slots are being freed, or
  // nullopt if that depends on a rewind or a plan that has not been answered yet.
  std::optional<bool> MakeRoom(Queued& queued, const Demand& demand, Pass& pass);
  void GrowElasticJobs(Pass& pass);
  void ConsiderGrowing(const v1::JobRecord& record, Growth& growth, Pass& pass);
  static void Explain(Queued& queued, std::string_view reason, Pass& pass);

  const WorkerRegistry& workers_;
  SlotLedger& ledger_;
  PlanCache& plans_;
  const absl::Time& now_;
  const bool has_one_worker_;

  std::map<int64_t, Queued> queued_;
  std::set<int64_t> to_rewind_;
  // These queued jobs have a `passed_by` that is not empty.
  std::set<int64_t> passed_;
  std::map<int64_t, Growth> growth_;
  CapacitySnapshot snapshot_;
  absl::Time last_full_pass_ = absl::InfinitePast();
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_SCHEDULER_H_
