#include "tests/simulation/simulated_coordinator.h"

#include "common/job/state.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {

using coordinator::JobSnapshot;

void SimulatedCoordinator::Start() {
  machine_.emplace(StateMachine::Options{.worker_timeout = absl::Seconds(6)});
  machine_->SetTime(world_.now);
  for (const auto& [id, record] : database_) {
    if (!record.is_deleted()) machine_->Admit(record);
  }
}

void SimulatedCoordinator::Kill() {
  for (const auto& [time, task] : background_) {
    ++world_.tally[task.is_answer ? "answer lost in a crash" : "work lost in a crash"];
  }
  background_.clear();
  for (auto& [id, folder] : folders_) folder.busy_until = world_.now;
  machine_.reset();
}

void SimulatedCoordinator::Run() {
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

absl::Duration SimulatedCoordinator::Lag(const std::string& fault) {
  return world_.Fault(fault, 0.1) ? world_.Below(20) * kTick : absl::ZeroDuration();
}

void SimulatedCoordinator::InBackground(std::function<void()> work) {
  background_.emplace(world_.now + Lag("slow work"), BackgroundTask{std::move(work)});
}

void SimulatedCoordinator::InFolder(int64_t id, std::function<void()> work) {
  absl::Time& busy_until = folders_[id].busy_until;
  busy_until = std::max(busy_until, world_.now + Lag("slow work"));
  if (world_.Fault("hung folder", 0.003)) busy_until += absl::Seconds(40);
  background_.emplace(busy_until, BackgroundTask{std::move(work)});
}

void SimulatedCoordinator::Answer(int64_t id, std::function<void()> deliver) {
  const auto row = database_.find(id);
  const int attempts = row == database_.end() ? 0 : row->second.attempts();
  auto run = [this, id, attempts, serial = ++answers_, deliver = std::move(deliver)] {
    if (serial < newest_answer_[id]) ++world_.tally["answer out of order"];
    newest_answer_[id] = std::max(newest_answer_[id], serial);
    if (const auto record = machine_->jobs().Find(id); !record.ok()) {
      if (id != 0) ++world_.tally["answer after a deletion"];
    } else if ((*record)->job().state() == v1::Job::CANCELLED) {
      ++world_.tally["answer after a cancel"];
    } else if ((*record)->attempts() > attempts) {
      ++world_.tally["answer after a newer attempt has started"];
    }
    deliver();
  };
  background_.emplace(world_.now + Lag("late answer"), BackgroundTask{std::move(run), true});
}

void SimulatedCoordinator::NoteIfStale(const std::string& work, const v1::AttemptId& attempt) {
  if (!machine_->attempts().IsCurrent(attempt)) {
    ++world_.tally[work + " answered after its attempt"];
  }
}

void SimulatedCoordinator::StartEffects() {
  if (!machine_) return;
  const Effects effects = machine_->TakeEffects();
  for (const auto& [job, text] : effects.events) {
    for (const char* event :
         {"growing to", "is set aside", "waited for each other", "is damaged, so",
          "which has a higher priority", "which it had overtaken", "planning how",
          "waiting for the storage"}) {
      if (text.find(event) != std::string::npos) ++world_.tally[event];
    }
  }
  if (!effects.saves.empty()) StartSave(effects.saves);
  StartFolderWork(effects);
  // A request to stop planning may always come too late, so here every plan is answered.
  for (const Effects::Compile& compile : effects.compiles) {
    const int64_t id = compile.attempt.job();
    InBackground([this, id, compile, job = machine_->jobs().Snapshot(id)] {
      Answer(id,
             [this, compile, result = coordinator::CompileJob(job.record, *compile.prepared, {})] {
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

void SimulatedCoordinator::StartSave(const std::set<int64_t>& ids) {
  std::vector<v1::JobRecord> records;
  records.reserve(ids.size());
  for (const int64_t id : ids) records.push_back(machine_->jobs().Snapshot(id).WithProgram());
  InBackground([this, records = std::move(records)] {
    if (world_.Fault("crash before the store", 0.01)) return Kill();
    const absl::Status status = StatusOfDisk("failed save", 0.03);
    if (status.ok()) {
      for (const v1::JobRecord& record : records) Store(record);
      CheckSlots();
    }
    if (world_.Fault("crash after the store", 0.01)) return Kill();
    Answer(0, [this, status] { machine_->Saved(status); });
  });
}

absl::Status SimulatedCoordinator::StatusOfDisk(const std::string& fault, double probability) {
  return world_.Fault(fault, probability) ? absl::UnavailableError("the disk is full")
                                          : absl::OkStatus();
}

void SimulatedCoordinator::Store(const v1::JobRecord& record) {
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
    world_.tally["shrunk"] += ranks < resources.ranks() ? 1 : 0;
  }
  row = record;
}

void SimulatedCoordinator::StartFolderWork(const Effects& effects) {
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

void SimulatedCoordinator::Append(const Effects::Append& append) {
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

void SimulatedCoordinator::Commit(const Effects::Commit& commit) {
  const int64_t id = commit.attempt.job();
  const v1::CheckpointManifest manifest = commit.Manifest();
  v1::Checkpoint checkpoint;
  checkpoint.set_step(manifest.state().position().step());
  checkpoint.set_directory(absl::StrCat(id, "/", checkpoint.step()));
  EXPECT_EQ(database_.at(id).attempts(), commit.attempt.number()) << "an old attempt is not fenced";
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

coordinator::RewindResult SimulatedCoordinator::Rewind(int64_t id) {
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

void SimulatedCoordinator::CheckSlots() const {
  std::map<std::string, int> taken;
  for (const auto& [id, record] : database_) {
    for (const v1::WorkerInfo& worker : record.attempt().workers()) {
      EXPECT_LE(++taken[worker.id()], worker.slots());
    }
  }
}

}  // namespace gradmesh::simulation
