#include "coordinator/effect_executor.h"

#include <algorithm>
#include <thread>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "coordinator/persistence/handed_over.h"

namespace gradmesh::coordinator {
namespace {

// Other jobs' file work waits only if this many folders hang at once.
constexpr size_t kMostFolderThreads = 64;
// Even on a small host, a few long plans must not keep a short one waiting.
constexpr size_t kFewestPlanningThreads = 4;

constexpr absl::Duration kOutageRetry = absl::Seconds(1);

void LogIfFailed(const absl::Status& status) {
  LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 1) << Printable(status.message());
}

}  // namespace

EffectExecutor::EffectExecutor(FileSystem& files, Store& store, Deliver deliver)
    : files_(files),
      store_(store),
      deliver_(std::move(deliver)),
      log_thread_("log", 1),
      database_thread_("database", 1),
      folder_threads_("folder", kMostFolderThreads),
      planning_threads_("planning", std::max<size_t>(kFewestPlanningThreads,
                                                     std::thread::hardware_concurrency())) {}

void EffectExecutor::Start(Effects effects, const StateMachine& machine, absl::Time now) {
  StartSave(effects.saves, machine.jobs());
  StartLogging(std::move(effects.events), machine.jobs(), now);
  StartFolderWork(effects, machine.jobs());
  StartPlanning(effects, machine.jobs());
  if (effects.garbage.empty()) return;
  Add(log_thread_, 0, [garbage = std::move(effects.garbage)]() mutable { garbage.clear(); });
}

void EffectExecutor::Stop() {
  if (!is_stopping_.HasBeenNotified()) is_stopping_.Notify();
  for (auto& [job, source] : planning_) source.request_stop();
}

void EffectExecutor::AwaitIdle() {
  const auto is_idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished_ == 0; };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_idle));
}

void EffectExecutor::StartSave(const std::set<int64_t>& ids, const JobTable& jobs) {
  if (ids.empty()) return;
  std::vector<JobSnapshot> snapshots;
  snapshots.reserve(ids.size());
  for (const int64_t id : ids) snapshots.push_back(jobs.Snapshot(id));
  Add(database_thread_, 0, [this, snapshots = std::move(snapshots)] {
    const absl::Status status = store_.Save(snapshots);
    LogIfFailed(Annotate("will try again to store the jobs", status));
    deliver_([&](StateMachine& machine) { machine.Saved(status); });
  });
}

void EffectExecutor::StartLogging(std::vector<Effects::Event> events, const JobTable& jobs,
                                  absl::Time now) {
  if (events.empty()) return;
  std::map<int64_t, std::vector<std::string>> lines_by_job;
  for (const auto& [job, text] : events) {
    if (job != 0) lines_by_job[job].push_back(text);
  }
  for (auto& [id, of_job] : lines_by_job) {
    const v1::Job& job = jobs.records().at(id).job();
    AddToFolder(job, [job, now, lines = std::move(of_job)](JobFolder& folder) {
      for (const std::string& line : lines) LogIfFailed(folder.AddHistory(job, now, line));
    });
  }
  // Standard error may be a file on the storage, or a pipe that nobody reads.
  Add(log_thread_, 0, [events = std::move(events)] {
    for (const auto& [job, text] : events) {
      LOG(INFO) << (job == 0 ? "" : absl::StrCat("job ", job, " ")) << text;
    }
  });
}

void EffectExecutor::StartFolderWork(Effects& effects, const JobTable& jobs) {
  const auto job_of = [&](int64_t id) -> const v1::Job& { return jobs.records().at(id).job(); };
  for (const Effects::Append& append : effects.appends) {
    AddToFolder(job_of(append.report->attempt().job()), [this, append](JobFolder& folder) {
      const absl::StatusOr<int> added = folder.AddRecords(*append.report);
      if (added.ok()) LogIfFailed(folder.AddEvents(*append.report, *added));
      deliver_([&](StateMachine& machine) { machine.Appended(append, added); });
    });
  }
  for (const Effects::Commit& commit : effects.commits) {
    AddToFolder(job_of(commit.attempt.job()), [this, commit](JobFolder& folder) {
      const auto result = folder.Commit(commit.attempt.number(), commit.Manifest());
      deliver_([&](StateMachine& machine) { machine.Committed(commit, result); });
    });
  }
  for (const Effects::Discard& discard : effects.discards) {
    AddToFolder(job_of(discard.attempt.job()), [discard](JobFolder& folder) {
      LogIfFailed(folder.Discard(discard.attempt.number(), discard.step));
    });
  }
  for (const Effects::Removal& removal : effects.removals) {
    AddToFolder(job_of(removal.job), [this, removal](JobFolder& /*folder*/) {
      LogIfFailed(checkpoint::Remove(files_, removal.directory));
    });
  }
  for (const v1::AttemptId& attempt : effects.publications) {
    const v1::Job& job = job_of(attempt.job());
    AddToFolder(job, [this, attempt, job](JobFolder& folder) {
      OutlastOutage(job.id(), [&] {
        absl::Status status = folder.PublishModel(attempt.number(), job);
        deliver_([&](StateMachine& machine) { machine.Published(attempt, status); });
        return status;
      }).IgnoreError();
    });
  }
  for (JobSnapshot& rewind : effects.rewinds) {
    const v1::Job& job = job_of(rewind.record.job().id());
    AddToFolder(job, [this, snapshot = std::move(rewind)](JobFolder& folder) {
      const auto result = folder.Rewind(snapshot.WithProgram());
      deliver_([&](StateMachine& machine) { machine.Rewound(snapshot.record.job().id(), result); });
    });
  }
  for (v1::JobRecord& ended : effects.last_commits) {
    const int64_t id = ended.job().id();
    AddToFolder(job_of(id), [this, id, record = std::move(ended)](JobFolder& folder) {
      LogIfFailed(OutlastOutage(id, [&] { return CommitHandedOver(files_, folder, record); }));
    });
  }
  for (const int64_t id : effects.finalizations) {
    AddToFolder(job_of(id), [this, job = job_of(id)](JobFolder& folder) {
      const absl::Status status = OutlastOutage(job.id(), [&] { return folder.Finalize(job); });
      LogIfFailed(status);
      if (status.ok()) store_.NoteFinalized(job.id());
      deliver_([&](StateMachine& machine) { machine.Finalized(job.id()); });
    });
    folders_.erase(id);
  }
}

void EffectExecutor::StartPlanning(const Effects& effects, const JobTable& jobs) {
  for (const int64_t job : effects.planning_stops) {
    if (auto entry = planning_.extract(job)) entry.mapped().request_stop();
  }
  for (const int64_t job : effects.finalizations) planning_.erase(job);
  for (const Effects::Compile& compile : effects.compiles) {
    const int64_t id = compile.attempt.job();
    AddToPlanner(id, [this, compile, job = jobs.Snapshot(id)](const std::stop_token& stop) {
      auto result = CompileJob(job.record, *compile.prepared, stop);
      if (stop.stop_requested()) return;
      deliver_([&](StateMachine& machine) { machine.Compiled(compile, std::move(result)); });
    });
  }
  for (const Effects::Plan& plan : effects.plans) {
    AddToPlanner(
        plan.job, [this, plan, job = jobs.Snapshot(plan.job)](const std::stop_token& stop) {
          auto result = PlanJob(job, plan.target, stop);
          if (stop.stop_requested()) return;
          deliver_([&](StateMachine& machine) { machine.Planned(plan, std::move(result)); });
        });
  }
}

absl::Status EffectExecutor::OutlastOutage(int64_t job, absl::FunctionRef<absl::Status()> work) {
  for (;;) {
    absl::Status status = work();
    if (!IsOutage(status)) return status;
    LogIfFailed(Annotate(absl::StrCat("job ", job, " waits for its storage"), status));
    if (is_stopping_.WaitForNotificationWithTimeout(kOutageRetry)) return status;
  }
}

void EffectExecutor::AddToFolder(const v1::Job& job, std::function<void(JobFolder&)> work) {
  std::shared_ptr<JobFolder>& folder = folders_[job.id()];
  if (folder == nullptr) folder = std::make_shared<JobFolder>(files_, job.directory());
  Add(folder_threads_, job.id(), [folder, work = std::move(work)] { work(*folder); });
}

void EffectExecutor::AddToPlanner(int64_t job, std::function<void(const std::stop_token&)> work) {
  if (is_stopping_.HasBeenNotified()) return;
  Add(planning_threads_, job, [stop = planning_[job].get_token(), work = std::move(work)] {
    if (!stop.stop_requested()) work(stop);
  });
}

void EffectExecutor::Add(TaskPool& pool, int64_t key, std::function<void()> task) {
  {
    const absl::MutexLock lock(mutex_);
    ++unfinished_;
  }
  pool.Add(key, [this, task = std::move(task)] {
    task();
    const absl::MutexLock lock(mutex_);
    --unfinished_;
  });
}

}  // namespace gradmesh::coordinator
