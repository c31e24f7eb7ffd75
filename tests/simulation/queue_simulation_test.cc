// These tests check the rules of the queue, on a cluster that has no faults and never runs out of
// work. Rewinds and plans are answered in a random order, but within the same tick.

#include <functional>

#include "common/job/state.h"
#include "coordinator/state_machine.h"
#include "tests/simulation/simulated_worker.h"
#include "tests/unit/coordinator/fetched_tasks.h"
#include "tests/unit/coordinator/instant_answers.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {
namespace {

using coordinator::Effects;

constexpr int kWorkers = 4;
constexpr int kSlots = 2 * kWorkers;
constexpr int kSeeds = 10;

// A simulated cluster that checks the queue's invariants at every change.
class BusyCluster {
 public:
  explicit BusyCluster(uint64_t seed) : world_(seed) {
    for (int i = 0; i < kWorkers; ++i) {
      workers_.push_back(
          std::make_unique<SimulatedWorker>(world_, absl::StrCat("w", i), i, kSlots / kWorkers));
    }
  }

  void Entitle(const std::string& user, double share, int quota) {
    v1::Account account;
    account.set_name(user);
    account.set_share(share);
    account.set_quota(quota);
    machine_.SetEntitlement(account);
    if (quota > 0) quotas_[user] = quota;
  }

  int64_t Submit(const std::string& owner, int ranks, int steps, int priority = 0) {
    static const auto& base = *new v1::JobSpec(SmallJob({{"checkpoint.every_steps", "1000000"}}));
    v1::JobRecord record;
    v1::Job& job = *record.mutable_job();
    const int64_t id = std::ssize(machine_.jobs().records()) + 1;
    job.set_id(id);
    job.set_owner(owner);
    job.set_priority(priority);
    *job.mutable_spec() = base;
    job.mutable_spec()->mutable_resources()->set_ranks(ranks);
    job.mutable_spec()->mutable_train()->set_steps(steps);
    job.set_state(v1::Job::QUEUED);
    machine_.Admit(std::move(record));
    return id;
  }

  // Submits a job unless the user already has a few that wait.
  void TopUp(const std::string& owner, int most_ranks) {
    const auto waiting = std::ranges::count_if(
        machine_.scheduler().queued(),
        [&](const auto& entry) { return JobOf(entry.first).owner() == owner; });
    if (waiting < 4) Submit(owner, 1 + world_.Below(most_ranks), 20 + world_.Below(40));
  }

  void Tick() {
    machine_.SetTime(world_.now += kTick);
    for (auto& [key, gang] : world_.gangs) gang.Step();
    for (const auto& worker : workers_) {
      worker->Tick();
      Hear(*worker);
      const coordinator::Assignments& assignments = machine_.assignments();
      const std::string& id = worker->info().id();
      if (assignments.AreStored(id) && assignments.RevisionFor(id) != worker->revision()) {
        worker->Obey(coordinator::WithTasks(assignments, id));
      }
    }
    while (!unanswered_.empty()) AdvanceWhileDue();
    for (const auto& [id, running] : machine_.attempts().running()) {
      slot_ticks[JobOf(id).owner()] += machine_.jobs().records().at(id).attempt().workers_size();
    }
  }

  const v1::Job& JobOf(int64_t id) const { return machine_.jobs().records().at(id).job(); }
  World& world() { return world_; }

  std::map<std::string, int64_t> slot_ticks;
  int preemptions = 0;
  int overtakings = 0;

 private:
  void Hear(SimulatedWorker& worker) {
    const auto receipt = machine_.Report(std::make_shared<const v1::WorkerReport>(worker.Report()));
    ASSERT_THAT(receipt, IsOk());
    worker.Acknowledge(*receipt);
    CarryOut(machine_.TakeEffects());
    // As in the daemon, the machine advances only if that is due, and now and then.
    if (machine_.is_due() || world_.Chance(0.3)) AdvanceWhileDue();
  }

  void AdvanceWhileDue() {
    do {
      for (std::function<void()>& answer : std::exchange(unanswered_, {})) {
        if (world_.Chance(0.5)) {
          answer();
        } else {
          unanswered_.push_back(std::move(answer));
        }
      }
      machine_.Advance();
      CarryOut(machine_.TakeEffects());
    } while (machine_.is_due());
  }

  void CarryOut(const Effects& effects) {
    if (!effects.events.empty()) Check(effects);
    for (const Effects::Plan& plan : effects.plans) {
      unanswered_.emplace_back([this, plan, job = machine_.jobs().Snapshot(plan.job)] {
        machine_.Planned(plan, coordinator::PlanJob(job, plan.target, {}));
      });
    }
    for (const Effects::Compile& compile : effects.compiles) coordinator::Answer(machine_, compile);
    for (const Effects::Append& append : effects.appends) {
      int64_t& steps = steps_[append.report->attempt().job()];
      const int64_t known = steps - append.report->first_record();
      // Within an attempt, a worker sends records again until it hears that they are stored.
      const int attempt = append.report->attempt().number();
      if (std::exchange(appending_attempt_[append.report->attempt().job()], attempt) != attempt) {
        EXPECT_EQ(known, 0) << "a step was repeated";
      }
      for (int64_t i = known; i < append.report->records_size(); ++i) {
        EXPECT_EQ(append.report->records(i).step().step(), ++steps) << "a step was repeated";
      }
      machine_.Appended(append, static_cast<int>(append.report->records_size() - known));
    }
    for (const Effects::Commit& commit : effects.commits) {
      v1::Checkpoint checkpoint;
      checkpoint.set_step(saved_[commit.attempt.job()] = commit.step);
      machine_.Committed(commit, checkpoint);
    }
    for (const v1::AttemptId& attempt : effects.publications) {
      machine_.Published(attempt, absl::OkStatus());
    }
    for (const coordinator::JobSnapshot& job : effects.rewinds) {
      const int64_t id = job.record.job().id();
      coordinator::RewindResult found;
      found.position.set_step(found.records = saved_[id]);
      // An attempt that is stopped before its first report has nothing to save.
      EXPECT_LE(steps_[id] - saved_[id], 1) << "a preemption has lost work";
      steps_[id] = saved_[id];
      unanswered_.emplace_back([this, id, found] { machine_.Rewound(id, found); });
    }
    for (const int64_t id : effects.finalizations) machine_.Finalized(id);
    if (!effects.saves.empty()) machine_.Saved(absl::OkStatus());
  }

  void Check(const Effects& effects) {
    std::map<std::string, int> held;
    for (const auto& [id, running] : machine_.attempts().running()) {
      const v1::JobRecord& record = machine_.jobs().records().at(id);
      const v1::Job& job = record.job();
      EXPECT_EQ(record.attempt().workers_size(),
                record.has_train() ? job.spec().resources().ranks() : 1);
      for (const v1::WorkerInfo& worker : record.attempt().workers()) {
        EXPECT_LE(++held[worker.id()], worker.slots());
      }
      EXPECT_LE(held[job.owner()] += record.attempt().workers_size(),
                quotas_.contains(job.owner()) ? quotas_[job.owner()] : kSlots);
      for (const int64_t passed : record.attempt().passed_jobs()) {
        overtakings += overtaken_.emplace(id, passed).second ? 1 : 0;
      }
    }
    for (const auto& [id, text] : effects.events) {
      constexpr std::string_view kWords = "preempted by job ";
      if (text.find(kWords) == std::string::npos) continue;
      const v1::Job& other = JobOf(std::stoll(text.substr(text.find(kWords) + kWords.size())));
      EXPECT_TRUE(
          other.priority() > JobOf(id).priority() ||
          (other.priority() == JobOf(id).priority() && overtaken_.contains({id, other.id()})))
          << text;
      ++preemptions;
    }
  }

  World world_;
  coordinator::StateMachine machine_{{}};
  std::vector<std::unique_ptr<SimulatedWorker>> workers_;
  std::vector<std::function<void()>> unanswered_;
  std::map<std::string, int> quotas_;
  std::map<int64_t, int64_t> steps_;
  std::map<int64_t, int> appending_attempt_;
  std::map<int64_t, int64_t> saved_;
  std::set<std::pair<int64_t, int64_t>> overtaken_;
};

// Returns how many ticks it takes until the job trains, while two users keep the queue full.
int TicksUntilRunning(BusyCluster& cluster, const std::string& owner, int priority) {
  const auto busy_tick = [&] {
    cluster.TopUp("ada", 2);
    cluster.TopUp("bob", 3);
    cluster.Tick();
  };
  for (int tick = 0; tick < 100; ++tick) busy_tick();
  const int64_t id = cluster.Submit(owner, kSlots, 20, priority);
  int ticks = 0;
  for (; cluster.JobOf(id).state() != v1::Job::RUNNING && ticks < 2000; ++ticks) busy_tick();
  for (int tick = 0; tick < 60; ++tick) busy_tick();
  EXPECT_EQ(cluster.JobOf(id).state(), v1::Job::SUCCEEDED);
  return ticks;
}

TEST(Queue, SmallJobsFillTheGapsButDoNotStarveOneThatNeedsTheWholeCluster) {
  for (int seed = 1; seed <= kSeeds; ++seed) {
    BusyCluster cluster(seed);
    // Its owner's four earlier jobs come first. Each job takes at most 60 ticks.
    EXPECT_LT(TicksUntilRunning(cluster, "ada", /*priority=*/0), 6 * 60) << seed;
    EXPECT_GT(cluster.overtakings, 0);
    EXPECT_GT(cluster.preemptions, 0);
  }
}

TEST(Queue, AHigherPriorityDoesNotWaitForJobsToEnd) {
  for (int seed = 1; seed <= kSeeds; ++seed) {
    BusyCluster cluster(seed);
    for (int i = 0; i < kSlots / 2; ++i) cluster.Submit("ada", 2, 100'000);
    EXPECT_LT(TicksUntilRunning(cluster, "eve", /*priority=*/1), 50) << seed;
  }
}

TEST(Queue, SlotsGoByShareWhateverTheSizeOfTheJobs) {
  for (int seed = 1; seed <= kSeeds; ++seed) {
    BusyCluster cluster(seed);
    cluster.Entitle("ada", /*share=*/3, /*quota=*/0);
    for (int tick = 0; tick < 1500; ++tick) {
      cluster.TopUp("bob", 2);
      cluster.TopUp("ada", 1);
      cluster.Tick();
    }
    const auto all = static_cast<double>(cluster.slot_ticks["ada"] + cluster.slot_ticks["bob"]);
    EXPECT_NEAR(cluster.slot_ticks["ada"] / all, 0.75, 0.08) << seed;
    EXPECT_GT(all / 1500, 0.85 * kSlots) << seed;
  }
}

TEST(Queue, AUserWhoHasHadNothingComesBeforeALongBacklog) {
  BusyCluster cluster(1);
  for (int i = 0; i < 20; ++i) cluster.Submit("ada", kSlots, 20);
  for (int tick = 0; tick < 60; ++tick) cluster.Tick();
  const int64_t late = cluster.Submit("bob", kSlots, 20);
  for (int tick = 0; tick < 200; ++tick) cluster.Tick();
  EXPECT_EQ(cluster.JobOf(late).state(), v1::Job::SUCCEEDED);
  EXPECT_FALSE(HasEnded(cluster.JobOf(12)));
}

TEST(Queue, AnyMixOfSizesPrioritiesAndQuotasFinishes) {
  for (int seed = 1; seed <= 5 * kSeeds; ++seed) {
    BusyCluster cluster(seed);
    World& world = cluster.world();
    cluster.Entitle("0", 1, /*quota=*/3);
    int64_t last = 0;
    for (int tick = 0; tick < 200; ++tick, cluster.Tick()) {
      const int user = world.Below(3);
      if (world.Chance(0.1)) {
        last = cluster.Submit(absl::StrCat(user), 1 + world.Below(user == 0 ? 3 : kSlots),
                              5 + world.Below(30), world.Below(3));
      }
    }
    for (int64_t id = 1; id <= last; ++id) {
      for (int tick = 0; tick < 2000 && !HasEnded(cluster.JobOf(id)); ++tick) cluster.Tick();
      ASSERT_EQ(cluster.JobOf(id).state(), v1::Job::SUCCEEDED)
          << seed << " " << cluster.JobOf(id).reason();
    }
  }
}

}  // namespace
}  // namespace gradmesh::simulation
