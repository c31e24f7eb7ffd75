// Runs the real state machine against simulated workers, disks and a network that loses, delays and
// repeats messages. Effects are slow, their answers come late and out of order, and a crash of the
// coordinator loses both. One seed decides everything. After a time of faults, every job must
// finish.

#include <functional>
#include <numeric>

#include "common/job/state.h"
#include "tests/simulation/simulated_coordinator.h"
#include "tests/simulation/simulated_worker.h"
#include "tests/unit/coordinator/fetched_tasks.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {
namespace {

constexpr int kTicksOfFaults = 150;
constexpr int kMostTicks = 6000;
constexpr int kJobs = 3;

const std::vector<v1::JobSpec>& Specs() {
  const auto spec = [](const char* resources) {
    return SmallJob({{"resources", resources},
                     {"train", absl::StrCat("{steps: ", kSteps, "}")},
                     {"checkpoint", absl::StrCat("{every_steps: 4, keep: ", kKeep, "}")},
                     {"recovery", "{max_retries: 1000, hang_timeout: 4}"}});
  };
  static const auto& specs =
      *new std::vector{spec("{ranks: 1}"), spec("{ranks: 2}"), spec("{ranks: 4}"),
                       spec("{ranks: 4, min_ranks: 1}"), spec("{ranks: 4, min_ranks: 3}")};
  return specs;
}

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : world_(seed) {
    workers_.resize(4);
    for (size_t i = 0; i < workers_.size(); ++i) StartWorker(i);
    coordinator_.Start();
  }

  const Tally& tally() const { return world_.tally; }

  void Run() {
    for (int tick = 0; tick < kMostTicks && !testing::Test::HasFailure(); ++tick) {
      world_.has_faults = tick < kTicksOfFaults;
      if (!world_.has_faults && coordinator_.database().size() == kJobs &&
          std::ranges::all_of(coordinator_.database(),
                              [](const auto& row) { return HasEnded(row.second.job()); })) {
        return CheckEnd();
      }
      world_.now += kTick;
      if (machine()) machine()->SetTime(world_.now);
      if (world_.has_faults) InjectFaults();
      Mend();
      ActAsUsers();
      Step();
    }
    ADD_FAILURE() << "the jobs did not finish";
    for (const auto& [id, record] : coordinator_.database()) {
      std::cout << id << ": " << record.job().reason() << '\n';
    }
  }

 private:
  std::optional<coordinator::StateMachine>& machine() { return coordinator_.machine(); }

  void StartWorker(size_t i) {
    workers_[i] = std::make_shared<SimulatedWorker>(
        world_, absl::StrCat("w", i), static_cast<int>(i % 3), 1 + static_cast<int>(i / 3));
  }

  void InjectFaults() {
    std::shared_ptr<SimulatedWorker>& worker = workers_[world_.Below(workers_.size())];
    const absl::Time later = world_.now + absl::Seconds(1 + world_.Below(12));
    if (worker && world_.Fault("frozen worker", 0.01)) {
      worker->frozen_until = worker->cut_until = later;
    }
    if (worker && world_.Fault("cut network", 0.01)) worker->cut_until = later;
    if (worker && world_.Fault("broken host", 0.002)) {
      worker->broken_until = later + absl::Seconds(30);
    }
    if (worker && world_.Fault("drained worker", 0.01)) worker->is_draining = true;
    if (worker && world_.Fault("killed worker", 0.02)) {
      if (machine() && world_.Chance(0.5)) machine()->NoteHangUp(worker->info().id());
      worker.reset();
    }
    if (world_.Fault("killed coordinator", 0.015)) coordinator_.Kill();
    for (auto& [key, gang] : world_.gangs) {
      if (gang.is_broken || gang.has_finished || gang.is_deadlocked) continue;
      gang.is_broken = world_.Fault("killed rank", 0.015);
      gang.is_deadlocked = world_.Fault("deadlock", 0.005);
    }
    for (const auto& [id, folder] : coordinator_.folders()) {
      if (!folder.checkpoints.empty() && world_.Fault("damaged checkpoint", 0.005)) {
        world_.damaged.emplace(id, *folder.checkpoints.rbegin());
      }
    }
  }

  void Mend() {
    if (!machine() && world_.Chance(0.1)) coordinator_.Start();
    for (size_t i = 0; i < workers_.size(); ++i) {
      if (!workers_[i] && world_.Chance(0.05)) StartWorker(i);
    }
  }

  void ActAsUsers() {
    if (!machine()) return;
    if (coordinator_.database().size() < kJobs && world_.Chance(0.1)) {
      const int64_t id = std::ssize(coordinator_.database()) + 1;
      v1::Job& job = *coordinator_.database()[id].mutable_job();
      job.set_id(id);
      job.set_directory(absl::StrCat(id));
      *job.mutable_spec() = Specs()[world_.Below(Specs().size())];
      job.set_owner(absl::StrCat(world_.Below(2)));
      job.set_priority(world_.Below(3) / 2);
      job.set_state(v1::Job::QUEUED);
      machine()->Admit(coordinator_.database()[id]);
    }
    const int64_t id = 1 + world_.Below(kJobs);
    if (world_.Fault("pause", 0.01)) machine()->Pause(id).IgnoreError();
    if (world_.Fault("checkpoint on request", 0.02)) machine()->RequestCheckpoint(id).IgnoreError();
    if (world_.Fault("cancel", 0.003) && machine()->Cancel(id).ok()) cancelled_.insert(id);
    if (world_.has_faults && machine()->Remove(id).ok()) {
      coordinator_.database().at(id).set_is_deleted(true);
    }
    if (world_.Chance(0.1)) machine()->Resume(id).IgnoreError();
  }

  void Step() {
    for (auto& [key, gang] : world_.gangs) gang.Step();
    coordinator_.Run();
    for (std::shared_ptr<SimulatedWorker>& worker : workers_) {
      if (!worker || world_.now < worker->frozen_until) continue;
      worker->Tick();
      if (world_.now < worker->cut_until) continue;
      const v1::WorkerReport report = worker->Report();
      Send([this, report, sender = std::weak_ptr(worker)] { Hear(report, sender); });
      // A worker has one call for assignments open at a time, so they come late, but in order.
      if (machine() && !world_.Fault("late assignments", 0.2)) SendAssignments(*worker);
      if (report.leaving()) worker.reset();
    }
    while (!network_.empty() && network_.begin()->first <= world_.now) {
      network_.extract(network_.begin()).mapped()();
    }
  }

  void Send(const std::function<void()>& deliver) {
    if (world_.Fault("lost message", 0.1)) return;
    network_.emplace(world_.now + (world_.Fault("late message", 0.1) ? world_.Below(20) * kTick
                                                                     : absl::ZeroDuration()),
                     deliver);
    if (world_.Fault("repeated message", 0.05)) {
      network_.emplace(world_.now + world_.Below(40) * kTick, deliver);
    }
  }

  void SendAssignments(SimulatedWorker& worker) {
    const coordinator::Assignments& assignments = machine()->assignments();
    const std::string& id = worker.info().id();
    if (!assignments.AreStored(id) || assignments.RevisionFor(id) == worker.revision()) return;
    const v1::AssignmentSet assigned = coordinator::WithTasks(assignments, id);
    std::map<Key, bool> sent;
    std::map<Key, bool> stored;
    for (const v1::Assignment& assignment : assigned.assignments()) {
      sent[KeyOf(assignment.task().attempt())] = assignment.guidance().stop();
    }
    for (const auto& [job, record] : coordinator_.database()) {
      if (std::ranges::count(record.attempt().workers(), id, &v1::WorkerInfo::id) == 0) continue;
      stored[{job, record.attempts()}] = !record.attempt().stop_reason().empty();
    }
    EXPECT_EQ(sent, stored) << "a worker hears of a change before the database";
    worker.Obey(assigned);
  }

  void Hear(const v1::WorkerReport& report, const std::weak_ptr<SimulatedWorker>& sender) {
    if (!machine()) return;
    const auto receipt = machine()->Report(std::make_shared<const v1::WorkerReport>(report));
    ASSERT_THAT(receipt, IsOk());
    coordinator_.Run();
    if (!machine()) return;
    Send([receipt, sender] {
      if (const auto worker = sender.lock()) worker->Acknowledge(*receipt);
    });
  }

  void CheckEnd() {
    std::vector<int64_t> all_steps(kSteps);
    std::iota(all_steps.begin(), all_steps.end(), 1);
    for (const auto& [id, record] : coordinator_.database()) {
      if (cancelled_.contains(id) && record.job().state() == v1::Job::CANCELLED) continue;
      EXPECT_EQ(record.job().state(), v1::Job::SUCCEEDED) << record.job().reason();
      EXPECT_TRUE(coordinator_.folders().at(id).has_model);
      EXPECT_EQ(coordinator_.folders().at(id).metrics, all_steps);
    }
  }

  World world_;
  SimulatedCoordinator coordinator_{world_};
  std::vector<std::shared_ptr<SimulatedWorker>> workers_;
  std::multimap<absl::Time, std::function<void()>> network_;
  std::set<int64_t> cancelled_;
};

TEST(Simulation, EveryJobFinishesAndNoInvariantBreaks) {
  const char* only = std::getenv("GRADMESH_SEED");
  const char* count = std::getenv("GRADMESH_SEEDS");
  uint64_t first = 1;
  uint64_t last = count == nullptr ? 3000 : std::stoull(count);
  if (only != nullptr) first = last = std::stoull(only);
  Tally tally;
  for (uint64_t seed = first; seed <= last && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("to run only this one, set GRADMESH_SEED=", seed));
    Simulation simulation(seed);
    simulation.Run();
    for (const auto& [what, times] : simulation.tally()) tally[what] += times;
  }
  for (const auto& [what, times] : tally) std::cout << what << ": " << times << '\n';
  if (only != nullptr) return;
  EXPECT_EQ(tally.size(), 44) << "something has never happened";
  EXPECT_THAT(tally, testing::Each(testing::Pair(testing::_, testing::Gt(0))));
}

}  // namespace

}  // namespace gradmesh::simulation
