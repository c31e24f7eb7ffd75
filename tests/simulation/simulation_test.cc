// Runs the real state machine against simulated workers, disks and a network that loses, delays and
// repeats messages. Effects are slow, their answers come late and out of order, and a crash of the
// coordinator loses both. One seed decides everything. After a time of faults, every job must
// finish.

#include <functional>
#include <numeric>

#include "common/job/state.h"
#include "coordinator/state_machine.h"
#include "tests/simulation/simulated_worker.h"
#include "tests/unit/coordinator/fetched_tasks.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {
namespace {

using coordinator::Effects;
using coordinator::JobSnapshot;
using coordinator::StateMachine;

constexpr int kTicksOfFaults = 150;
constexpr int kMostTicks = 6000;
constexpr int kJobs = 3;
constexpr int kSteps = 30;
constexpr int kKeep = 2;

// Counts how often each thing has happened, so that the test can tell that it did.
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
  // The work on one folder runs in order, so none runs before this time.
  absl::Time busy_until;
};

// One piece of the coordinator's background work, or the delivery of its answer.
struct BackgroundTask {
  std::function<void()> run;
  bool is_answer = false;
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
      if (machine_) machine_->SetTime(world_.now);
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
    machine_->SetTime(world_.now);
    for (const auto& [id, record] : database_) {
      if (!record.is_deleted()) machine_->Admit(record);
    }
  }

  void KillCoordinator() {
    for (const auto& [time, task] : background_) {
      ++tally_[task.is_answer ? "answer lost in a crash" : "work lost in a crash"];
    }
    background_.clear();
    for (auto& [id, folder] : folders_) folder.busy_until = world_.now;
    machine_.reset();
  }

  void InjectFaults() {
    std::shared_ptr<SimulatedWorker>& worker = workers_[world_.Below(workers_.size())];
    const absl::Time later = world_.now + absl::Seconds(1 + world_.Below(12));
    if (worker && Fault("frozen worker", 0.01)) worker->frozen_until = worker->cut_until = later;
    if (worker && Fault("cut network", 0.01)) worker->cut_until = later;
    if (worker && Fault("broken host", 0.002)) worker->broken_until = later + absl::Seconds(30);
    if (worker && Fault("drained worker", 0.01)) worker->is_draining = true;
    if (worker && Fault("killed worker", 0.02)) {
      if (machine_ && world_.Chance(0.5)) machine_->NoteHangUp(worker->info().id());
      worker.reset();
    }
    if (Fault("killed coordinator", 0.015)) KillCoordinator();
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
      job.set_state(v1::Job::QUEUED);
      machine_->Admit(database_[id]);
    }
    const int64_t id = 1 + world_.Below(kJobs);
    if (Fault("pause", 0.01)) machine_->Pause(id).IgnoreError();
    if (Fault("checkpoint on request", 0.02)) machine_->RequestCheckpoint(id).IgnoreError();
    if (Fault("cancel", 0.003) && machine_->Cancel(id).ok()) cancelled_.insert(id);
    if (has_faults_ && machine_->Remove(id).ok()) database_.at(id).set_is_deleted(true);
    if (world_.Chance(0.1)) machine_->Resume(id).IgnoreError();
  }

  void Step() {
    for (auto& [key, gang] : world_.gangs) gang.Step();
    RunCoordinator();
    for (std::shared_ptr<SimulatedWorker>& worker : workers_) {
      if (!worker || world_.now < worker->frozen_until) continue;
      worker->Tick();
      if (world_.now < worker->cut_until) continue;
      const v1::WorkerReport report = worker->Report();
      Send([this, report, sender = std::weak_ptr(worker)] { Hear(report, sender); });
      // A worker has one call for assignments open at a time, so they come late, but in order.
      if (machine_ && !Fault("late assignments", 0.2)) SendAssignments(*worker);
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

  // From here on, the methods do what the real coordinator does around its state machine.
  void SendAssignments(SimulatedWorker& worker) {
    const coordinator::Assignments& assignments = machine_->assignments();
    const std::string& id = worker.info().id();
    if (!assignments.AreStored(id) || assignments.RevisionFor(id) == worker.revision()) return;
    const v1::AssignmentSet assigned = coordinator::WithTasks(assignments, id);
    std::map<Key, bool> sent;
    std::map<Key, bool> stored;
    for (const v1::Assignment& assignment : assigned.assignments()) {
      sent[KeyOf(assignment.task().attempt())] = assignment.guidance().stop();
    }
    for (const auto& [job, record] : database_) {
      if (std::ranges::count(record.attempt().workers(), id, &v1::WorkerInfo::id) == 0) continue;
      stored[{job, record.attempts()}] = !record.attempt().stop_reason().empty();
    }
    EXPECT_EQ(sent, stored) << "a worker hears of a change before the database";
    worker.Obey(assigned);
  }

  void Hear(const v1::WorkerReport& report, const std::weak_ptr<SimulatedWorker>& sender) {
    if (!machine_) return;
    const auto receipt = machine_->Report(std::make_shared<const v1::WorkerReport>(report));
    ASSERT_THAT(receipt, IsOk());
    RunCoordinator();
    if (!machine_) return;
    Send([receipt, sender] {
      if (const auto worker = sender.lock()) worker->Acknowledge(*receipt);
    });
  }

  // Runs the state machine, and the background tasks that are due, until nothing is left to do.
  void RunCoordinator() {
    while (machine_) {
      machine_->Advance();
      StartEffects();
      while (machine_ && !background_.empty() && background_.begin()->first <= world_.now) {
        background_.extract(background_.begin()).mapped().run();
        StartEffects();
      }
      if (machine_ && !machine_->is_due()) return;
    }
  }

  absl::Duration Lag(const std::string& fault) {
    return Fault(fault, 0.1) ? world_.Below(20) * kTick : absl::ZeroDuration();
  }

  void InBackground(std::function<void()> work) {
    background_.emplace(world_.now + Lag("slow work"), BackgroundTask{std::move(work)});
  }

  void InFolder(int64_t id, std::function<void()> work) {
    absl::Time& busy_until = folders_[id].busy_until;
    busy_until = std::max(busy_until, world_.now + Lag("slow work"));
    if (Fault("hung folder", 0.003)) busy_until += absl::Seconds(40);
    background_.emplace(busy_until, BackgroundTask{std::move(work)});
  }

  // Delivers an answer about a job, or about the database if `id` is 0.
  void Answer(int64_t id, std::function<void()> deliver) {
    const auto row = database_.find(id);
    const int attempts = row == database_.end() ? 0 : row->second.attempts();
    auto run = [this, id, attempts, serial = ++answers_, deliver = std::move(deliver)] {
      if (serial < newest_answer_[id]) ++tally_["answer out of order"];
      newest_answer_[id] = std::max(newest_answer_[id], serial);
      if (const auto record = machine_->jobs().Find(id); !record.ok()) {
        if (id != 0) ++tally_["answer after a deletion"];
      } else if ((*record)->job().state() == v1::Job::CANCELLED) {
        ++tally_["answer after a cancel"];
      } else if ((*record)->attempts() > attempts) {
        ++tally_["answer after a newer attempt has started"];
      }
      deliver();
    };
    background_.emplace(world_.now + Lag("late answer"), BackgroundTask{std::move(run), true});
  }

  void NoteIfStale(const std::string& work, const v1::AttemptId& attempt) {
    if (!machine_->attempts().IsCurrent(attempt)) ++tally_[work + " answered after its attempt"];
  }

  void StartEffects() {
    if (!machine_) return;
    const Effects effects = machine_->TakeEffects();
    for (const auto& [job, text] : effects.events) {
      for (const char* event :
           {"growing to", "is set aside", "waited for each other", "is damaged, so",
            "which has a higher priority", "which it had overtaken", "planning how",
            "waiting for the storage"}) {
        if (text.find(event) != std::string::npos) ++tally_[event];
      }
    }
    if (!effects.saves.empty()) StartSave(effects.saves);
    StartFolderWork(effects);
    // A request to stop planning may always come too late, so here every plan is answered.
    for (const Effects::Compile& compile : effects.compiles) {
      const int64_t id = compile.attempt.job();
      InBackground([this, id, compile, job = machine_->jobs().Snapshot(id)] {
        Answer(id, [this, compile,
                    result = coordinator::CompileJob(job.record, *compile.prepared, {})] {
          NoteIfStale("compile", compile.attempt);
          machine_->Compiled(compile, result);
        });
      });
    }
    for (const Effects::Plan& plan : effects.plans) {
      InBackground([this, plan, job = machine_->jobs().Snapshot(plan.job)] {
        Answer(plan.job, [this, plan, result = coordinator::PlanJob(job, plan.target, {})] {
          machine_->Planned(plan, result);
        });
      });
    }
  }

  void StartSave(const std::set<int64_t>& ids) {
    std::vector<v1::JobRecord> records;
    records.reserve(ids.size());
    for (const int64_t id : ids) records.push_back(machine_->jobs().Snapshot(id).WithProgram());
    InBackground([this, records = std::move(records)] {
      if (Fault("crash before the store", 0.01)) return KillCoordinator();
      const absl::Status status = StatusOfDisk("failed save", 0.03);
      if (status.ok()) {
        for (const v1::JobRecord& record : records) Store(record);
        CheckSlots();
      }
      if (Fault("crash after the store", 0.01)) return KillCoordinator();
      Answer(0, [this, status] { machine_->Saved(status); });
    });
  }

  absl::Status StatusOfDisk(const std::string& fault, double probability) {
    return Fault(fault, probability) ? absl::UnavailableError("the disk is full")
                                     : absl::OkStatus();
  }

  void Store(const v1::JobRecord& record) {
    v1::JobRecord& row = database_.at(record.job().id());
    EXPECT_GE(record.attempts(), row.attempts());
    if (HasEnded(row.job())) {
      EXPECT_EQ(record.job().state(), row.job().state());
    }
    if (record.attempts() > row.attempts() && record.has_train() && record.has_attempt()) {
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

  void StartFolderWork(const Effects& effects) {
    for (const Effects::Append& append : effects.appends) {
      InFolder(append.report->attempt().job(), [this, append] { Append(append); });
    }
    for (const Effects::Commit& commit : effects.commits) {
      InFolder(commit.attempt.job(), [this, commit] { Commit(commit); });
    }
    for (const Effects::Removal& removal : effects.removals) {
      InFolder(removal.job, [this, removal] {
        std::set<int64_t>& checkpoints = folders_[removal.job].checkpoints;
        const int64_t step = std::stoll(removal.directory.substr(removal.directory.find('/') + 1));
        EXPECT_GE(std::distance(checkpoints.upper_bound(step), checkpoints.end()), kKeep)
            << "a checkpoint went too early";
        checkpoints.erase(step);
      });
    }
    for (const v1::AttemptId& attempt : effects.publications) {
      InFolder(attempt.job(), [this, attempt] {
        EXPECT_EQ(world_.gangs.at(KeyOf(attempt)).step, kSteps);
        const absl::Status status = StatusOfDisk("failed publication", 0.1);
        folders_[attempt.job()].has_model |= status.ok();
        Answer(attempt.job(), [this, attempt, status] { machine_->Published(attempt, status); });
      });
    }
    for (const JobSnapshot& job : effects.rewinds) {
      const int64_t id = job.record.job().id();
      InFolder(id, [this, id] {
        EXPECT_FALSE(database_.at(id).has_attempt())
            << "a rewind came before the end of the attempt was stored";
        const absl::Status status = StatusOfDisk("failed rewind", 0.05);
        const auto result =
            status.ok() ? absl::StatusOr<coordinator::RewindResult>(Rewind(id)) : status;
        Answer(id, [this, id, result] { machine_->Rewound(id, result); });
      });
    }
    for (const int64_t id : effects.finalizations) {
      InFolder(id, [this, id] {
        EXPECT_TRUE(HasEnded(database_.at(id).job())) << "staged files went before the job's end";
        Answer(id, [this, id] { machine_->Finalized(id); });
      });
    }
  }

  void Append(const Effects::Append& append) {
    const v1::AttemptReport& report = *append.report;
    const int64_t id = report.attempt().job();
    EXPECT_EQ(database_.at(id).attempts(), report.attempt().number())
        << "an old attempt is not fenced";
    std::vector<int64_t>& metrics = folders_[id].metrics;
    const int64_t known = std::ssize(metrics) - report.first_record();
    ASSERT_GE(known, 0) << "lines are lost";
    const absl::Status status = StatusOfDisk("failed append", 0.03);
    int added = 0;
    for (; status.ok() && known + added < report.records_size(); ++added) {
      metrics.push_back(report.records(known + added).step().step());
    }
    Answer(id, [this, append, result = status.ok() ? absl::StatusOr<int>(added) : status] {
      NoteIfStale("append", append.report->attempt());
      machine_->Appended(append, result);
    });
  }

  void Commit(const Effects::Commit& commit) {
    const int64_t id = commit.attempt.job();
    const v1::CheckpointManifest manifest = commit.Manifest();
    v1::Checkpoint checkpoint;
    checkpoint.set_step(manifest.state().position().step());
    checkpoint.set_directory(absl::StrCat(id, "/", checkpoint.step()));
    EXPECT_EQ(database_.at(id).attempts(), commit.attempt.number())
        << "an old attempt is not fenced";
    EXPECT_EQ(manifest.files_size(), database_.at(id).job().workers_size());
    for (const auto& file : manifest.files()) {
      EXPECT_EQ(file.name(), absl::StrCat(commit.attempt.number()));
    }
    EXPECT_GE(folders_[id].metrics.size(), checkpoint.step());
    const absl::Status status = StatusOfDisk("failed commit", 0.05);
    if (status.ok() && folders_[id].checkpoints.insert(checkpoint.step()).second) {
      world_.damaged.erase({id, checkpoint.step()});
    }
    Answer(id, [this, commit,
                result = status.ok() ? absl::StatusOr<v1::Checkpoint>(checkpoint) : status] {
      NoteIfStale("commit", commit.attempt);
      machine_->Committed(commit, result);
    });
  }

  coordinator::RewindResult Rewind(int64_t id) {
    Folder& folder = folders_[id];
    coordinator::RewindResult found;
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
  std::multimap<absl::Time, BackgroundTask> background_;
  int64_t answers_ = 0;
  std::map<int64_t, int64_t> newest_answer_;  // By job.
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
  EXPECT_EQ(tally.size(), 44) << "something has never happened";
  EXPECT_THAT(tally, testing::Each(testing::Pair(testing::_, testing::Gt(0))));
}

}  // namespace

}  // namespace gradmesh::simulation
