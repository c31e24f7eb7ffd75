// Runs the real state machine against simulated workers, disks and a network that loses, delays and
// repeats. One seed decides everything. After a time of faults, every job must finish.

#include <functional>
#include <numeric>

#include "common/job/state.h"
#include "coordinator/state_machine.h"
#include "tests/simulation/simulated_worker.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {
namespace {

using coordinator::Effects;
using coordinator::StateMachine;

constexpr int kTicksOfFaults = 150;
constexpr int kMostTicks = 6000;
constexpr int kJobs = 3;
constexpr int kSteps = 30;
constexpr int kKeep = 2;

// How often each thing has happened, so that a test can tell that it did.
using Tally = std::map<std::string, int>;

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

struct Folder {
  std::vector<int64_t> metrics;
  std::set<int64_t> checkpoints;
  bool has_model = false;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Tally& tally) : tally_(tally), world_(seed) {
    workers_.resize(4);
    for (size_t i = 0; i < workers_.size(); ++i) StartWorker(i);
    StartCoordinator();
  }

  void Run() {
    for (int tick = 0; tick < kMostTicks && !testing::Test::HasFailure(); ++tick) {
      has_faults_ = tick < kTicksOfFaults;
      if (!has_faults_ && database_.size() == kJobs &&
          std::ranges::all_of(database_,
                              [](const auto& row) { return HasEnded(row.second.job()); })) {
        return CheckEnd();
      }
      world_.now += kTick;
      if (has_faults_) InjectFaults();
      Mend();
      ActAsUsers();
      Step();
    }
    ADD_FAILURE() << "the jobs did not finish";
    for (const auto& [id, record] : database_) {
      std::cout << id << ": " << record.job().reason() << '\n';
    }
  }

 private:
  bool Fault(const std::string& name, double probability) {
    return has_faults_ && world_.Chance(probability) && ++tally_[name] > 0;
  }

  void StartWorker(size_t i) {
    workers_[i] = std::make_shared<SimulatedWorker>(
        world_, absl::StrCat("w", i), static_cast<int>(i % 3), 1 + static_cast<int>(i / 3));
  }

  void StartCoordinator() {
    machine_.emplace(StateMachine::Options{.worker_timeout = absl::Seconds(6)});
    for (const auto& [id, record] : database_) machine_->Admit(record, world_.now);
  }

  void InjectFaults() {
    std::shared_ptr<SimulatedWorker>& worker = workers_[world_.Below(workers_.size())];
    const absl::Time later = world_.now + absl::Seconds(1 + world_.Below(12));
    if (worker && Fault("frozen worker", 0.01)) worker->frozen_until = worker->cut_until = later;
    if (worker && Fault("cut network", 0.01)) worker->cut_until = later;
    if (worker && Fault("drained worker", 0.01)) worker->is_draining = true;
    if (worker && Fault("killed worker", 0.02)) {
      if (machine_ && world_.Chance(0.5)) machine_->NoteHangUp(worker->info().id());
      worker.reset();
    }
    if (Fault("killed coordinator", 0.015)) machine_.reset();
    for (auto& [key, gang] : world_.gangs) {
      if (gang.is_broken || gang.has_finished || gang.is_deadlocked) continue;
      gang.is_broken = Fault("killed rank", 0.015);
      gang.is_deadlocked = Fault("deadlock", 0.005);
    }
    for (const auto& [id, folder] : folders_) {
      if (!folder.checkpoints.empty() && Fault("damaged checkpoint", 0.005)) {
        world_.damaged.emplace(id, *folder.checkpoints.rbegin());
      }
    }
  }

  void Mend() {
    if (!machine_ && world_.Chance(0.1)) StartCoordinator();
    for (size_t i = 0; i < workers_.size(); ++i) {
      if (!workers_[i] && world_.Chance(0.05)) StartWorker(i);
    }
  }

  void ActAsUsers() {
    if (!machine_) return;
    if (database_.size() < kJobs && world_.Chance(0.1)) {
      const int64_t id = std::ssize(database_) + 1;
      v1::Job& job = *database_[id].mutable_job();
      job.set_id(id);
      job.set_directory(absl::StrCat(id));
      *job.mutable_spec() = Specs()[world_.Below(Specs().size())];
      job.set_owner(absl::StrCat(world_.Below(2)));
      job.set_priority(world_.Below(3) / 2);
      machine_->Admit(database_[id], world_.now);
    }
    const int64_t id = 1 + world_.Below(kJobs);
    if (Fault("pause", 0.01)) machine_->Pause(id, world_.now).IgnoreError();
    if (Fault("checkpoint on request", 0.02)) machine_->RequestCheckpoint(id).IgnoreError();
    if (Fault("cancel", 0.001) && machine_->Cancel(id, world_.now).ok()) cancelled_.insert(id);
    if (world_.Chance(0.1)) machine_->Resume(id).IgnoreError();
  }

  void Step() {
    for (auto& [key, gang] : world_.gangs) gang.Step();
    Settle();
    for (std::shared_ptr<SimulatedWorker>& worker : workers_) {
      if (!worker || world_.now < worker->frozen_until) continue;
      worker->Tick();
      if (world_.now < worker->cut_until) continue;
      const v1::WorkerReport report = worker->Report();
      Send([this, report, sender = std::weak_ptr(worker)] { Hear(report, sender); });
      // A worker has one call for orders open at a time, so those come late, but in order.
      if (machine_ && !Fault("late orders", 0.2) &&
          machine_->OrdersRevision(worker->info().id()) != worker->revision()) {
        worker->Obey(machine_->OrdersFor(worker->info().id()));
      }
      if (report.leaving()) worker.reset();
    }
    while (!network_.empty() && network_.begin()->first <= world_.now) {
      network_.extract(network_.begin()).mapped()();
    }
  }

  void Send(const std::function<void()>& deliver) {
    if (Fault("lost message", 0.1)) return;
    network_.emplace(
        world_.now + (Fault("late message", 0.1) ? world_.Below(20) * kTick : absl::ZeroDuration()),
        deliver);
    if (Fault("repeated message", 0.05)) {
      network_.emplace(world_.now + world_.Below(40) * kTick, deliver);
    }
  }

  // This and the next three do what the real coordinator does around its state machine.
  void Hear(const v1::WorkerReport& report, const std::weak_ptr<SimulatedWorker>& sender) {
    if (!machine_) return;
    v1::ReportReceipt receipt;
    for (const v1::AttemptReport& attempt : report.attempts()) {
      v1::ReportReceipt::Entry& entry = *receipt.add_stored();
      *entry.mutable_attempt() = attempt.attempt();
      entry.set_records(attempt.first_record() + attempt.records_size());
      if (!machine_->IsCurrent(attempt.attempt())) continue;
      std::vector<int64_t>& metrics = folders_[attempt.attempt().job()].metrics;
      for (int i = 0; i < attempt.records_size(); ++i) {
        ASSERT_LE(attempt.first_record() + i, metrics.size()) << "lines are lost";
        if (attempt.first_record() + i < metrics.size()) continue;
        metrics.push_back(attempt.records(i).step().step());
        machine_->AddProgress(attempt.attempt().job(), attempt.records(i));
      }
    }
    ASSERT_THAT(machine_->Report(report, world_.now), IsOk());
    Settle();
    if (!machine_) return;
    for (v1::ReportReceipt::Entry& entry : *receipt.mutable_stored()) {
      if (machine_->IsCurrent(entry.attempt())) {
        entry.set_settled_step(machine_->SettledStep(entry.attempt().job()));
      }
    }
    Send([receipt, sender] {
      if (const auto worker = sender.lock()) worker->Acknowledge(receipt);
    });
  }

  void Settle() {
    while (machine_) {
      machine_->Advance(world_.now);
      const Effects effects = machine_->TakeEffects();
      if (effects.empty()) return;
      if (Fault("crash before the store", 0.01)) return machine_.reset();
      for (const int64_t id : effects.changed_jobs) Store(machine_->jobs().at(id));
      for (const auto& [job, text] : effects.events) {
        for (const char* event :
             {"growing to", "is set aside", "waited for each other", "is damaged, so",
              "which has a higher priority", "which it had overtaken"}) {
          if (text.find(event) != std::string::npos) ++tally_[event];
        }
      }
      CheckSlots();
      if (Fault("crash after the store", 0.01)) return machine_.reset();
      CarryOut(effects);
    }
  }

  void Store(const v1::JobRecord& record) {
    v1::JobRecord& row = database_.at(record.job().id());
    EXPECT_GE(record.attempts(), row.attempts());
    if (HasEnded(row.job())) {
      EXPECT_EQ(record.job().state(), row.job().state());
    }
    if (record.attempts() > row.attempts() && record.has_train()) {
      const Folder& folder = folders_[record.job().id()];
      const int64_t newest = folder.checkpoints.empty() ? 0 : *folder.checkpoints.rbegin();
      EXPECT_EQ(record.train().first_record(), newest)
          << "an attempt starts from the newest checkpoint";
      EXPECT_EQ(folder.metrics.size(), newest);
      const v1::ResourceSpec& resources = record.job().spec().resources();
      const int ranks = record.attempt().workers_size();
      EXPECT_GE(ranks, resources.has_min_ranks() ? resources.min_ranks() : resources.ranks());
      EXPECT_LE(ranks, resources.ranks());
      tally_["shrunk"] += ranks < resources.ranks() ? 1 : 0;
    }
    row = record;
  }

  void CarryOut(const Effects& effects) {
    const absl::Status full_disk = absl::UnavailableError("the disk is full");
    for (const Effects::Commit& commit : effects.commits) {
      const int64_t id = commit.attempt.job();
      v1::Checkpoint checkpoint;
      checkpoint.set_step(commit.manifest.state().position().step());
      checkpoint.set_directory(absl::StrCat(id, "/", checkpoint.step()));
      EXPECT_EQ(database_.at(id).attempts(), commit.attempt.number())
          << "an old attempt is not fenced";
      EXPECT_EQ(commit.manifest.files_size(), database_.at(id).attempt().workers_size());
      for (const auto& file : commit.manifest.files()) {
        EXPECT_EQ(file.name(), absl::StrCat(commit.attempt.number()));
      }
      EXPECT_GE(folders_[id].metrics.size(), checkpoint.step());
      const bool fails = Fault("failed commit", 0.05);
      if (!fails && folders_[id].checkpoints.insert(checkpoint.step()).second) {
        world_.damaged.erase({id, checkpoint.step()});
      }
      machine_->Committed(commit, fails ? absl::StatusOr<v1::Checkpoint>(full_disk) : checkpoint);
    }
    for (const std::string& directory : effects.removals) {
      std::set<int64_t>& checkpoints = folders_[std::stoll(directory)].checkpoints;
      const int64_t step = std::stoll(directory.substr(directory.find('/') + 1));
      EXPECT_GE(std::distance(checkpoints.upper_bound(step), checkpoints.end()), kKeep)
          << "a checkpoint went too early";
      checkpoints.erase(step);
    }
    for (const v1::AttemptId& attempt : effects.publications) {
      EXPECT_EQ(world_.gangs.at(KeyOf(attempt)).step, kSteps);
      const bool fails = Fault("failed publication", 0.1);
      folders_[attempt.job()].has_model |= !fails;
      machine_->Published(attempt, fails ? full_disk : absl::OkStatus());
    }
    for (const int64_t id : effects.rewinds) {
      EXPECT_FALSE(database_.at(id).has_attempt())
          << "a rewind came before the end of the attempt was stored";
      machine_->Rewound(id, Fault("failed rewind", 0.05)
                                ? absl::StatusOr<coordinator::Rewinding>(full_disk)
                                : Rewind(id));
    }
  }

  coordinator::Rewinding Rewind(int64_t id) {
    Folder& folder = folders_[id];
    coordinator::Rewinding found;
    for (const int64_t step : std::set(folder.checkpoints)) {
      v1::Checkpoint checkpoint;
      checkpoint.set_step(step);
      checkpoint.set_directory(absl::StrCat(id, "/", step));
      if (std::ranges::count(database_.at(id).damaged(), checkpoint.directory(),
                             &v1::Checkpoint::directory) > 0) {
        EXPECT_TRUE(world_.damaged.contains({id, step})) << "a whole checkpoint was given up";
        folder.checkpoints.erase(step);
        found.damaged.push_back(checkpoint);
        continue;
      }
      found.checkpoints.push_back(checkpoint);
      found.directory = checkpoint.directory();
      found.position.set_step(found.records = step);
    }
    folder.metrics.resize(found.records);
    return found;
  }

  void CheckSlots() const {
    std::map<std::string, int> taken;
    for (const auto& [id, record] : database_) {
      for (const v1::WorkerInfo& worker : record.attempt().workers()) {
        EXPECT_LE(++taken[worker.id()], worker.slots());
      }
    }
  }

  void CheckEnd() {
    std::vector<int64_t> all_steps(kSteps);
    std::iota(all_steps.begin(), all_steps.end(), 1);
    for (const auto& [id, record] : database_) {
      if (cancelled_.contains(id) && record.job().state() == v1::Job::CANCELLED) continue;
      EXPECT_EQ(record.job().state(), v1::Job::SUCCEEDED) << record.job().reason();
      EXPECT_TRUE(folders_[id].has_model);
      EXPECT_EQ(folders_[id].metrics, all_steps);
    }
  }

  Tally& tally_;
  World world_;
  bool has_faults_ = true;
  std::vector<std::shared_ptr<SimulatedWorker>> workers_;
  std::multimap<absl::Time, std::function<void()>> network_;
  std::optional<StateMachine> machine_;
  std::map<int64_t, v1::JobRecord> database_;
  std::map<int64_t, Folder> folders_;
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
    Simulation(seed, tally).Run();
  }
  for (const auto& [what, times] : tally) std::cout << what << ": " << times << '\n';
  if (only != nullptr) return;
  EXPECT_EQ(tally.size(), 27) << "something has never happened";
  EXPECT_THAT(tally, testing::Each(testing::Pair(testing::_, testing::Gt(0))));
}

}  // namespace

}  // namespace gradmesh::simulation
