#include "coordinator/state_machine.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/random.h"
#include "common/job/failure.h"
#include "common/job/length.h"
#include "common/job/state.h"
#include "common/mesh/layout.h"
#include "common/program/build.h"
#include "common/storage/job_files.h"
#include "coordinator/planner/planner.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kEvaluationsKept = 100;
constexpr absl::Duration kRecordsWait = absl::Seconds(1);

v1::AttemptId LatestAttempt(const v1::JobRecord& record) {
  v1::AttemptId attempt;
  attempt.set_job(record.job().id());
  attempt.set_number(record.attempts());
  return attempt;
}

int RanksOn(const v1::JobRecord& record, const std::string& worker_id) {
  return std::ranges::count(record.attempt().workers(), worker_id, &v1::WorkerInfo::id);
}

Hardware HardwareOf(const std::vector<Seat>& seats) {
  Hardware hardware = {.threads_per_rank = INT_MAX,
                       .device = seats[0].gpu ? v1::CUDA : v1::CPU,
                       .memory_bytes = INT64_MAX};
  for (const auto& [worker, gpu] : seats) {
    hardware.threads_per_rank = std::min(hardware.threads_per_rank, worker->threads_per_slot());
    hardware.memory_bytes =
        std::min(hardware.memory_bytes, gpu ? gpu->memory_bytes() : worker->memory_bytes());
  }
  return hardware;
}

Demand DemandOf(const v1::Job& job, const std::vector<Vacancy>& vacancies) {
  return {job.spec().resources().ranks(), DeviceFor(job.spec().resources(), vacancies)};
}

void AddStep(const v1::StepRecord& step, v1::Progress& progress) {
  // Plain means at first, and then moving ones.
  const auto blend = [&](double mean, double newest, int64_t span) {
    return mean + (newest - mean) / std::clamp<int64_t>(step.step(), 1, span);
  };
  const double rows =
      blend(progress.rows_per_second() * progress.seconds_per_step(), step.rows(), 200);
  progress.set_seconds_per_step(blend(progress.seconds_per_step(), step.seconds(), 200));
  progress.set_rows_per_second(rows / std::max(progress.seconds_per_step(), 1e-9));
  progress.set_loss(blend(progress.loss(), step.loss(), 10));
  *progress.mutable_last_step() = step;
}

}  // namespace

void StateMachine::Admit(v1::JobRecord record, absl::Time now) {
  const int64_t id = record.job().id();
  const v1::JobRecord& kept = jobs_[id] = std::move(record);
  if (HasEnded(kept.job())) return;
  (kept.has_attempt() ? running_ : queued_).insert(id);
  for (const v1::WorkerInfo& info : kept.attempt().workers()) {
    workers_.try_emplace(info.id(), Worker{info, now});
  }
  NoteIfFinished(kept);
}

absl::Status StateMachine::Cancel(int64_t id, absl::Time now) {
  GM_RETURN_IF_ERROR(Find(id).status());
  v1::JobRecord& record = jobs_.at(id);
  if (!HasEnded(record.job())) End(record, v1::Job::CANCELLED, "cancelled on request", now);
  if (record.job().state() == v1::Job::CANCELLED) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("job ", id, " has already ", StateName(record.job().state())));
}

void StateMachine::Report(const v1::WorkerReport& report, absl::Time now) {
  const v1::WorkerInfo& info = report.worker();
  Worker& worker = workers_[info.id()];
  if (!worker.has_reported) {
    effects_.events.push_back({0, absl::StrCat("worker ", Quoted(info.name()), " has joined with ",
                                               Counted(info.slots(), "slot"))});
  }
  worker = {.info = info, .last_seen = now, .has_reported = true};
  for (const v1::AttemptReport& attempt : report.attempts()) {
    worker.reported_slots[{attempt.attempt().job(), attempt.attempt().number()}] = attempt.slots();
    worker.reported_gpus.insert(attempt.gpus().begin(), attempt.gpus().end());
    for (const v1::Outcome& outcome : attempt.outcomes()) {
      if (!IsCurrent(attempt.attempt())) break;
      v1::JobRecord& record = jobs_.at(attempt.attempt().job());
      const auto& workers = record.attempt().workers();
      const int rank = outcome.rank();
      if (rank >= 0 && rank < workers.size() && workers[rank].id() == info.id()) {
        TakeOutcome(record, outcome, now);
      }
    }
  }
  if (report.leaving()) RemoveWorker(info.id(), "was stopped", now);
}

void StateMachine::AddProgress(int64_t id, const v1::Record& record) {
  v1::Progress& progress = *jobs_.at(id).mutable_job()->mutable_progress();
  if (record.has_step()) AddStep(record.step(), progress);
  if (!record.has_eval()) return;
  effects_.changed_jobs.insert(id);
  auto& evaluations = *progress.mutable_evaluations();
  *evaluations.Add() = record.eval();
  if (evaluations.size() > kEvaluationsKept) evaluations.erase(evaluations.begin());
}

void StateMachine::Conclude(const v1::AttemptId& attempt, const absl::Status& status,
                            absl::Time now) {
  if (!IsCurrent(attempt)) return;
  v1::JobRecord& record = jobs_.at(attempt.job());
  if (!status.ok()) return Fail(record, status, now);
  for (int rank = 0; rank < record.attempt().workers_size(); ++rank) {
    *record.mutable_job()->add_ranks() = record.attempt().finished().at(rank);
  }
  End(record, v1::Job::SUCCEEDED,
      "the model is " + JoinPath(record.job().directory(), job_files::kWeights), now);
}

void StateMachine::Advance(absl::Time now) {
  std::vector<std::string> lost;
  for (const auto& [id, worker] : workers_) {
    if (now - worker.last_seen > options_.worker_timeout) lost.push_back(id);
  }
  for (const std::string& id : lost) {
    RemoveWorker(id, "is lost: it was silent for " + absl::FormatDuration(options_.worker_timeout),
                 now);
  }
  for (const auto& [id, failing] : std::map(failing_)) {
    v1::JobRecord& record = jobs_.at(id);
    if (IsStoryComplete(record, failing, now))
      Fail(record, FromFailure(failing.first.failure()), now);
  }
  Schedule(now);
}

absl::StatusOr<const v1::JobRecord*> StateMachine::Find(int64_t id) const {
  if (const auto found = jobs_.find(id); found != jobs_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat("there is no job ", id));
}

bool StateMachine::IsCurrent(const v1::AttemptId& attempt) const {
  return running_.contains(attempt.job()) && jobs_.at(attempt.job()).attempts() == attempt.number();
}

std::vector<Vacancy> StateMachine::Vacancies() const {
  std::map<std::string_view, std::map<std::pair<int64_t, int>, int>> ordered;
  // Of all workers, since two on one host may offer the same GPU.
  std::set<std::string_view> busy_gpus;
  for (const auto& [id, worker] : workers_) {
    busy_gpus.insert(worker.reported_gpus.begin(), worker.reported_gpus.end());
  }
  for (const int64_t id : running_) {
    const v1::JobRecord& record = jobs_.at(id);
    busy_gpus.insert(record.attempt().gpus().begin(), record.attempt().gpus().end());
    for (const v1::WorkerInfo& info : record.attempt().workers()) {
      ++ordered[info.id()][{id, record.attempts()}];
    }
  }
  std::vector<Vacancy> vacancies;
  for (const auto& [id, worker] : workers_) {
    if (!worker.has_reported) continue;
    auto& taken = ordered[id];
    taken.insert(worker.reported_slots.begin(), worker.reported_slots.end());
    int free_slots = worker.info.slots();
    for (const auto& [attempt, slots] : taken) free_slots -= slots;
    vacancies.push_back({&worker.info, std::max(0, free_slots)});
    for (const v1::Gpu& gpu : worker.info.gpus()) {
      std::vector<const v1::Gpu*>& free_gpus = vacancies.back().free_gpus;
      if (std::ssize(free_gpus) < free_slots && busy_gpus.insert(gpu.uuid()).second)
        free_gpus.push_back(&gpu);
    }
  }
  std::ranges::stable_sort(vacancies, {}, [](const Vacancy& v) { return v.worker->name(); });
  return vacancies;
}

uint64_t StateMachine::OrdersRevision(const std::string& worker_id) const {
  uint64_t revision = 0;
  for (const int64_t id : running_) {
    const v1::JobRecord& record = jobs_.at(id);
    if (RanksOn(record, worker_id) > 0)
      revision = RandomBits(RandomBits(revision, id), record.attempts());
  }
  return revision;
}

v1::Orders StateMachine::OrdersFor(const std::string& worker_id) const {
  v1::Orders orders;
  orders.set_revision(OrdersRevision(worker_id));
  for (const int64_t id : running_) {
    const v1::JobRecord& record = jobs_.at(id);
    if (RanksOn(record, worker_id) == 0) continue;
    v1::Assignment& assignment = *orders.add_assignments();
    v1::Task& task = *assignment.mutable_task();
    *task.mutable_attempt() = LatestAttempt(record);
    *task.mutable_spec() = record.job().spec();
    task.set_directory(job_files::AttemptDirectory(record.job().directory(), record.attempts()));
    if (record.has_train()) {
      *task.mutable_train() = record.train();
    } else {
      task.mutable_prepare()->set_cache_directory(options_.cache_directory);
    }
    const auto& workers = record.attempt().workers();
    for (int rank = 0; rank < workers.size(); ++rank) {
      if (workers[rank].id() == worker_id) {
        assignment.add_ranks(rank);
        if (!record.attempt().gpus().empty()) assignment.add_gpus(record.attempt().gpus(rank));
      }
      if (workers[0].id() == worker_id)
        assignment.add_lease_addresses(workers[rank].lease_address());
    }
  }
  return orders;
}

void StateMachine::TakeOutcome(v1::JobRecord& record, const v1::Outcome& outcome, absl::Time now) {
  if (outcome.has_failure()) {
    Failing& failing = failing_.try_emplace(record.job().id(), Failing{outcome, now}).first->second;
    if (failing.first.vanished() && !outcome.vanished()) failing.first = outcome;
    failing.has_all_records |= outcome.rank() == 0;
    return;
  }
  if (outcome.has_prepared() && !record.has_train()) {
    if (const absl::Status status = TakePrepared(record, outcome.prepared(), now); !status.ok()) {
      Fail(record, status, now);
    }
  } else if (outcome.has_trained() && !record.attempt().finished().contains(outcome.rank())) {
    (*record.mutable_attempt()->mutable_finished())[outcome.rank()] = outcome.trained();
    effects_.changed_jobs.insert(record.job().id());
    NoteIfFinished(record);
  }
}

absl::Status StateMachine::TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared,
                                        absl::Time now) {
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(BuiltProgram built, BuildProgram(job.spec(), prepared));
  // A wrong layout is refused now, not after the wait for slots.
  GM_ASSIGN_OR_RETURN(CostedPlan costed, MakePlan(job.spec(), prepared.data(), built.program, {}));
  job.mutable_layers()->Assign(built.layers.begin(), built.layers.end());
  *record.mutable_train()->mutable_data() = prepared.data();
  *record.mutable_train()->mutable_program() = std::move(built.program);
  job.mutable_progress()->set_total_steps(TotalSteps(job.spec(), prepared.data()));
  for (const std::string& warning : built.warnings) Warn(job, warning);
  if (job.check_only()) {
    // The ranks are imagined, so they may well not fit the host that has read the data.
    const v1::WorkerInfo& worker = record.attempt().workers(0);
    const bool on_gpu = !worker.gpus().empty() && job.spec().resources().device() != "cpu";
    const Hardware here = HardwareOf({{&worker, on_gpu ? &worker.gpus(0) : nullptr}});
    absl::StatusOr<CostedPlan> fitted =
        MakePlan(job.spec(), prepared.data(), record.train().program(), here);
    if (fitted.ok()) {
      costed = *std::move(fitted);
    } else {
      job.add_warnings(absl::StrCat("on this one host, ", fitted.status().message()));
    }
    *job.mutable_plan() = std::move(costed.plan);
    *job.mutable_estimate() = std::move(costed.estimate);
    End(record, v1::Job::SUCCEEDED, "checked", now);
    return absl::OkStatus();
  }
  record.clear_attempt();
  SetState(
      record, v1::Job::QUEUED,
      absl::StrCat("prepared ", Counted(prepared.data().train_rows(), "row"), " for training and ",
                   FormatCount(prepared.data().eval_rows()), " for evaluation"));
  return absl::OkStatus();
}

void StateMachine::NoteIfFinished(const v1::JobRecord& record) {
  if (record.has_attempt() && record.attempt().finished_size() == record.attempt().workers_size()) {
    effects_.finished.push_back(LatestAttempt(record));
  }
}

bool StateMachine::IsStoryComplete(const v1::JobRecord& record, const Failing& failing,
                                   absl::Time now) const {
  // Ranks often fail together, and the first may be ahead of rank 0 with its last records.
  if (!failing.first.vanished())
    return failing.has_all_records || now - failing.since >= kRecordsWait;
  // When a worker dies, mpirun takes the ranks of other workers with it.
  return std::ranges::all_of(record.attempt().workers(), [&](const v1::WorkerInfo& info) {
    const auto worker = workers_.find(info.id());
    return worker == workers_.end() || worker->second.last_seen >= failing.since;
  });
}

void StateMachine::RemoveWorker(const std::string& id, std::string_view why, absl::Time now) {
  const v1::WorkerInfo& info = workers_.at(id).info;
  const std::string cause =
      absl::StrCat("worker ", Quoted(info.name()), " on ", Printable(info.host()), " ", why);
  effects_.events.push_back({0, cause});
  for (const int64_t job : std::set(running_)) {
    v1::JobRecord& record = jobs_.at(job);
    for (int rank = 0; rank < record.attempt().workers_size(); ++rank) {
      if (record.attempt().workers(rank).id() == id &&
          !record.attempt().finished().contains(rank)) {
        Fail(record, absl::UnavailableError(cause), now);
      }
    }
  }
  workers_.erase(id);
}

// First come, first served, except that a job too large for the cluster holds up nobody.
void StateMachine::Schedule(absl::Time now) {
  if (queued_.empty()) return;
  std::vector<Vacancy> vacancies = Vacancies();
  int64_t first_waiting = 0;
  for (const int64_t id : std::set(queued_)) {
    v1::JobRecord& record = jobs_.at(id);
    if (first_waiting != 0) {
      SetState(record, v1::Job::QUEUED, "waiting behind earlier jobs");
      continue;
    }
    if (const absl::Status status = CheckCanEverRun(record.job()); !status.ok()) {
      Fail(record, status, now);
      continue;
    }
    const Placement placement =
        Place(record.has_train() ? DemandOf(record.job(), vacancies) : Demand(), vacancies);
    if (placement.seats.empty()) {
      SetState(record, v1::Job::QUEUED, "waiting: " + placement.reason);
      if (placement.fits_later) first_waiting = id;
    } else if (const absl::Status status = Start(record, placement); !status.ok()) {
      Fail(record, status, now);
    }
  }
}

absl::Status StateMachine::CheckCanEverRun(const v1::Job& job) const {
  if (!options_.has_one_worker || workers_.empty() || job.check_only()) return absl::OkStatus();
  std::vector<Vacancy> vacancies = Vacancies();
  const Placement placement = Place(DemandOf(job, vacancies), vacancies);
  if (!placement.seats.empty() || placement.fits_later) return absl::OkStatus();
  return BadField("resources.device", "the job cannot run here: ", placement.reason,
                  ". To train on the CPU, set resources.device to cpu");
}

absl::Status StateMachine::Start(v1::JobRecord& record, const Placement& placement) {
  v1::Job& job = *record.mutable_job();
  record.set_attempts(record.attempts() + 1);
  job.clear_workers();
  for (const auto& [worker, gpu] : placement.seats) {
    *record.mutable_attempt()->add_workers() = *worker;
    if (gpu != nullptr) record.mutable_attempt()->add_gpus(gpu->uuid());
    job.add_workers(worker->name());
  }
  if (!record.has_train()) {
    SetState(record, v1::Job::PREPARING, "reading the data");
    return absl::OkStatus();
  }
  GM_ASSIGN_OR_RETURN(CostedPlan costed,
                      MakePlan(job.spec(), record.train().data(), record.train().program(),
                               HardwareOf(placement.seats)));
  const v1::WorkerInfo& first = *placement.seats[0].worker;
  if (job.spec().resources().device() == "auto" && !placement.seats[0].gpu &&
      first.has_unusable_gpus()) {
    Warn(job, absl::StrCat("training on the CPU of worker ", Quoted(first.name()), ", since ",
                           first.why_no_gpus()));
  }
  *job.mutable_plan() = std::move(costed.plan);
  *job.mutable_estimate() = std::move(costed.estimate);
  *record.mutable_train()->mutable_plan() = job.plan();
  SetState(record, v1::Job::RUNNING,
           absl::StrCat("training for ", Counted(job.progress().total_steps(), "step"), " on ",
                        FormatRanks(job.plan()), ", with the workers ",
                        absl::StrJoin(std::set(job.workers().begin(), job.workers().end()), ", ")));
  return absl::OkStatus();
}

void StateMachine::Warn(v1::Job& job, const std::string& warning) {
  job.add_warnings(warning);
  effects_.events.push_back({job.id(), "warning: " + warning});
}

void StateMachine::Fail(v1::JobRecord& record, const absl::Status& status, absl::Time now) {
  *record.mutable_job()->mutable_failure() = ToFailure(status);
  End(record, v1::Job::FAILED, Describe(record.job().failure()), now);
}

void StateMachine::End(v1::JobRecord& record, v1::Job::State state, std::string_view reason,
                       absl::Time now) {
  failing_.erase(record.job().id());
  record.clear_attempt();
  record.clear_train();
  record.mutable_job()->mutable_end_time()->set_seconds(absl::ToUnixSeconds(now));
  SetState(record, state, reason);
}

void StateMachine::SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  v1::Job& job = *record.mutable_job();
  if (job.state() == state && job.reason() == reason) return;
  job.set_state(state);
  job.set_reason(Printable(reason));
  queued_.erase(job.id());
  running_.erase(job.id());
  if (!HasEnded(job)) (record.has_attempt() ? running_ : queued_).insert(job.id());
  effects_.changed_jobs.insert(job.id());
  effects_.events.push_back({job.id(), absl::StrCat(StateName(state), ": ", job.reason())});
}

}  // namespace gradmesh::coordinator
