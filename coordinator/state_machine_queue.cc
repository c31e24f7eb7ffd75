// How a job gets from the queue to an attempt: its rewind, its seats and its plan.

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/erase.h"
#include "common/base/random.h"
#include "common/job/course.h"
#include "common/job/failure.h"
#include "common/mesh/layout.h"
#include "common/program/build.h"
#include "common/storage/file_system.h"
#include "coordinator/planner/planner.h"
#include "coordinator/seating.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kRewindRetry = absl::Seconds(2);
// An elastic job waits so long for its own last processes to free their slots.
constexpr absl::Duration kLongestTeardown = absl::Seconds(10);
// Workers often come back together, and should cost one restart.
constexpr absl::Duration kBeforeGrowing = absl::Seconds(1);

uint64_t FingerprintOf(const std::vector<Vacancy>& vacancies) {
  uint64_t key = 1;
  for (const Vacancy& vacancy : vacancies) {
    key = DeriveKey(
        key, absl::StrCat(vacancy.worker->id(), " ", vacancy.free_slots, " ",
                          vacancy.free_gpus.size(), vacancy.why_unavailable, vacancy.is_doubtful));
  }
  return key;
}

}  // namespace

// First come, first served, except that a job too large for the cluster holds up nobody.
void StateMachine::Schedule() {
  bool is_blocked = false;
  for (auto next = queued_.begin(); next != queued_.end();) {
    auto& [id, queued] = *next++;
    v1::JobRecord& record = jobs_.at(id);
    if (record.needs_rewind() && now_ >= queued.not_before) effects_.rewinds.push_back(id);
    if (is_blocked) {
      SetState(record, v1::Job::QUEUED, "waiting behind earlier jobs");
    } else {
      is_blocked = TryToStart(record, queued);
    }
  }
  if (is_blocked) return;
  for (auto next = running_.begin(); next != running_.end();) {
    auto& [id, running] = *next++;
    ConsiderGrowing(jobs_.at(id), running);
  }
}

bool StateMachine::TryToStart(v1::JobRecord& record, Queued& queued) {
  // One that keeps failing lets others pass, and one that is about to go on keeps its place.
  if (now_ < queued.not_before) return false;
  if (record.needs_rewind()) return true;
  if (const absl::Status status = CheckCanEverRun(record); !status.ok()) {
    Fail(record, status);
    return false;
  }
  const std::vector<Vacancy> vacancies = Vacancies();
  const Demand demand = record.has_train() ? DemandOf(record, vacancies) : Demand();
  const Placement placement = Place(demand, vacancies);
  if (placement.seats.empty()) {
    SetState(record, v1::Job::QUEUED, "waiting: " + placement.reason);
    return placement.fits_later;
  }
  if (!record.has_train()) {
    Start(record, placement.seats);
    return false;
  }
  const bool is_full_size = std::ssize(placement.seats) == demand.ranks;
  if (!is_full_size && now_ - queued.since < kLongestTeardown &&
      roster_.HasProcessesOf(record.job().id(), now_)) {
    return true;
  }
  if (std::exchange(queued.refused_vacancies, FingerprintOf(vacancies)) ==
      FingerprintOf(vacancies)) {
    return false;
  }

  v1::Job& job = *record.mutable_job();
  absl::StatusOr<Seating> seating = FindSeating(record, vacancies);
  if (seating.ok()) {
    *job.mutable_plan() = *record.mutable_train()->mutable_plan() = seating->costed.plan;
    *job.mutable_estimate() = std::move(seating->costed.estimate);
    Start(record, seating->seats);
  } else if (is_full_size && !job.has_plan()) {
    Fail(record, seating.status());
  } else {
    SetState(record, v1::Job::QUEUED,
             absl::StrCat("waiting for more workers: ", seating.status().message()));
  }
  return false;
}

absl::Status StateMachine::CheckCanEverRun(const v1::JobRecord& record) const {
  if (!options_.has_one_worker || roster_.empty() || record.job().check_only()) {
    return absl::OkStatus();
  }
  std::vector<Vacancy> vacancies = Vacancies();
  for (Vacancy& vacancy : vacancies) vacancy.why_unavailable.clear();
  const Placement placement = Place(DemandOf(record, vacancies), vacancies);
  if (!placement.seats.empty() || placement.fits_later) return absl::OkStatus();
  return BadField("resources.device", "the job cannot run here: ", placement.reason,
                  ". To train on the CPU, set resources.device to cpu");
}

void StateMachine::Start(v1::JobRecord& record, const std::vector<Seat>& seats) {
  v1::Job& job = *record.mutable_job();
  record.set_attempts(record.attempts() + 1);
  job.clear_workers();
  for (const auto& [worker, gpu] : seats) {
    *record.mutable_attempt()->add_workers() = *worker;
    if (gpu != nullptr) record.mutable_attempt()->add_gpus(gpu->uuid());
    job.add_workers(worker->name());
  }
  running_.try_emplace(job.id(), Running{{record, /*adopted=*/false, now_}});
  if (!record.has_train()) return SetState(record, v1::Job::PREPARING, "reading the data");
  const v1::WorkerInfo& first = *seats[0].worker;
  if (job.spec().resources().device() == "auto" && !seats[0].gpu && first.has_unusable_gpus()) {
    Warn(job.id(), absl::StrCat("training on the CPU of worker ", Quoted(first.name()), ", since ",
                                first.why_no_gpus()));
  }
  SetState(record, v1::Job::RUNNING,
           absl::StrCat("attempt ", record.attempts(), " trains from step ",
                        job.progress().last_step().step(), " to ", job.progress().total_steps(),
                        " on ", FormatRanks(job.plan()), ", with the workers ",
                        absl::StrJoin(std::set(job.workers().begin(), job.workers().end()), ", ")));
}

void StateMachine::ConsiderGrowing(v1::JobRecord& record, Running& running) {
  const auto& workers = record.attempt().workers();
  if (!record.has_train() || workers.size() == record.job().spec().resources().ranks()) return;
  std::vector<Vacancy> vacancies = Vacancies(/*except=*/record.job().id());
  std::erase_if(vacancies, [](const Vacancy& vacancy) { return vacancy.is_doubtful; });
  if (Place(DemandOf(record, vacancies), vacancies).seats.size() <= workers.size()) {
    return running.could_grow_since.reset();
  }
  if (!running.could_grow_since) running.could_grow_since = now_;
  if (now_ - *running.could_grow_since < kBeforeGrowing) return;
  if (std::exchange(running.refused_vacancies, FingerprintOf(vacancies)) ==
      FingerprintOf(vacancies)) {
    return;
  }
  const absl::StatusOr<Seating> seating = FindSeating(record, vacancies);
  if (!seating.ok() || seating->seats.size() <= workers.size()) return;
  RequestStop(record, absl::StrCat("growing to ", seating->seats.size(), " ranks"));
}

absl::Status StateMachine::TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared) {
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(BuiltProgram built, BuildProgram(job.spec(), prepared));
  // A wrong layout is refused now, not after the wait for slots.
  GM_ASSIGN_OR_RETURN(CostedPlan costed, MakePlan(job.spec(), prepared.data(), built.program, {}));
  job.mutable_layers()->Assign(built.layers.begin(), built.layers.end());
  *record.mutable_train()->mutable_data() = prepared.data();
  *record.mutable_train()->mutable_program() = std::move(built.program);
  record.set_program_fingerprint(prepared.program_fingerprint());
  job.mutable_progress()->set_total_steps(Course(job.spec(), prepared.data()).last_step());
  for (const std::string& warning : built.warnings) Warn(job.id(), warning);
  if (!job.check_only()) {
    Requeue(record, absl::StrCat("prepared ", Counted(prepared.data().train_rows(), "row"),
                                 " for training and ", FormatCount(prepared.data().eval_rows()),
                                 " for evaluation"));
    return absl::OkStatus();
  }

  // The ranks are imagined, so they may well not fit the host that has read the data.
  const v1::WorkerInfo& worker = record.attempt().workers(0);
  const bool on_gpu = !worker.gpus().empty() && job.spec().resources().device() != "cpu";
  Hardware here = HardwareOf(std::vector<Seat>(job.spec().resources().ranks(),
                                               {&worker, on_gpu ? &worker.gpus(0) : nullptr}));
  here.threads_per_rank =
      std::max(1, worker.slots() * worker.threads_per_slot() / job.spec().resources().ranks());
  if (!job.spec().resources().has_threads()) costed.plan.set_threads(here.threads_per_rank);
  if (!Adapt(job.spec(), here, costed)) {
    const absl::StatusOr<CostedPlan> fitted =
        MakePlan(job.spec(), prepared.data(), record.train().program(), here);
    if (!fitted.ok()) Warn(job.id(), absl::StrCat("on this one host, ", fitted.status().message()));
    costed = fitted.value_or(costed);
  }
  *job.mutable_plan() = std::move(costed.plan);
  *job.mutable_estimate() = std::move(costed.estimate);
  End(record, v1::Job::SUCCEEDED, "checked");
  return absl::OkStatus();
}

void StateMachine::Rewound(int64_t id, const absl::StatusOr<Rewinding>& result) {
  v1::JobRecord& record = jobs_.at(id);
  if (absl::IsInvalidArgument(result.status())) return Fail(record, result.status());
  if (!result.ok()) {
    queued_.at(id).not_before = now_ + kRewindRetry;
    return Warn(id,
                absl::StrCat("cannot start yet, and will try again: ", result.status().message()));
  }
  record.set_needs_rewind(false);
  effects_.changed_jobs.insert(id);
  if (result->lacks_data) return record.clear_train();
  for (const v1::Checkpoint& damaged : result->damaged) {
    Warn(id, absl::StrCat("the checkpoint of step ", damaged.step(),
                          " is damaged, so the job goes on from step ", result->position.step(),
                          ": ", damaged.damage()));
  }
  v1::Job& job = *record.mutable_job();
  if (result->directory.empty() && job.resumed_job() != 0) {
    Warn(id, absl::StrCat("job ", job.resumed_job(),
                          " has no checkpoint, so this one starts from the beginning"));
  }
  // Those of its own are out of the way now, and it may save their steps again.
  EraseIf(*record.mutable_damaged(), [&](const v1::Checkpoint& damaged) {
    return damaged.directory().starts_with(JoinPath(job.directory(), ""));
  });
  record.mutable_train()->set_checkpoint(result->directory);
  record.mutable_train()->set_first_record(result->records);
  job.mutable_checkpoints()->Assign(result->checkpoints.begin(), result->checkpoints.end());

  v1::Progress& progress = *job.mutable_progress();
  const int64_t step = result->position.step();
  progress.set_total_steps(Course(job.spec(), record.train().data(), result->position).last_step());
  if (step > 0 || progress.has_last_step()) progress.mutable_last_step()->set_step(step);
  EraseIf(*progress.mutable_evaluations(),
          [&](const v1::EvalRecord& evaluation) { return evaluation.step() > step; });
}

}  // namespace gradmesh::coordinator
