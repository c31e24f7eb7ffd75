// How a job whose turn has come gets to an attempt: its rewind, its seats and its plan.

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/random.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/frontend/weight_checks.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/batch_schedule.h"
#include "common/job/failure.h"
#include "common/job/timestamps.h"
#include "common/storage/file_system.h"
#include "coordinator/erase.h"
#include "coordinator/planner/planner.h"
#include "coordinator/seating.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kRewindRetry = absl::Seconds(2);
// Workers often come back together, and should cost one restart.
constexpr absl::Duration kBeforeGrowing = absl::Seconds(1);

uint64_t FingerprintOf(const std::vector<Vacancy>& vacancies) {
  uint64_t key = 1;
  for (const Vacancy& vacancy : vacancies) {
    key = DeriveKey(key, absl::StrCat(vacancy.worker->id(), " ", vacancy.free_slots, " ",
                                      vacancy.free_gpus.size(), " ", vacancy.used_memory,
                                      vacancy.why_unavailable, vacancy.is_doubtful));
  }
  return key;
}

// Refuses settings that would be accepted and then have no effect.
absl::Status CheckStart(const v1::JobSpec& spec, const v1::Prepared& prepared,
                        const v1::Program& program) {
  GM_RETURN_IF_ERROR(CheckDecayExclusions(spec.optimizer(), program));
  TensorShapes offered;
  for (const v1::Variable& weight : prepared.weights()) {
    offered[weight.name()] = {weight.shape().begin(), weight.shape().end()};
  }
  return AtField("model.weights", Annotate(absl::StrJoin(spec.model().weights(), ", "),
                                           CheckBodyIsLoaded(program, offered)));
}

}  // namespace

std::optional<Seating> StateMachine::TrySeating(v1::JobRecord& record, Demand demand,
                                                const std::vector<Vacancy>& vacancies) {
  Queued& queued = queued_.at(record.job().id());
  const uint64_t fingerprint = FingerprintOf(vacancies) + demand.ranks;
  if (queued.refused_vacancies == fingerprint) return std::nullopt;
  const Demand asked = demand;
  absl::StatusOr<Seating> seating = FindSeating(record, vacancies, demand);
  if (seating.ok()) return *std::move(seating);

  const int ranks = static_cast<int>(SeatsFor(asked, vacancies).size());
  const bool is_full_size = ranks == record.job().spec().resources().ranks();
  // What is too small for a few ranks of an elastic job may do for more.
  const bool needs_more = !is_full_size && demand.too_small != asked.too_small;
  if (needs_more) {
    demand = asked;
    demand.ranks = demand.min_ranks = ranks + demand.group;
  }
  if (Place(demand, vacancies).fits_later) {
    queued.too_small = demand.too_small;
    queued.rank_bytes = demand.rank_bytes;
    if (needs_more) queued.too_few = ranks;
  } else if (is_full_size && !record.job().has_plan()) {
    Fail(record, seating.status());
  } else {
    queued.refused_vacancies = fingerprint;
    Explain(record,
            absl::StrCat("waiting for more workers: ", Printable(seating.status().message())));
  }
  return std::nullopt;
}

absl::Status StateMachine::CheckCanEverRun(const v1::JobRecord& record) const {
  if (!options_.has_one_worker || roster_.empty() || record.job().check_only()) {
    return absl::OkStatus();
  }
  std::vector<Vacancy> vacancies = Vacancies();
  for (Vacancy& vacancy : vacancies) vacancy.why_unavailable.clear();
  const Placement placement = Place(DemandOf(record, AnyHasGpus(vacancies)), vacancies);
  if (!placement.seats.empty() || placement.fits_later) return absl::OkStatus();
  return BadField("resources.device", "the job cannot run here: ", placement.reason,
                  ". To train on the CPU, set resources.device to cpu");
}

void StateMachine::Start(v1::JobRecord& record, const std::vector<Seat>& seats,
                         const std::vector<int64_t>& passed) {
  v1::Job& job = *record.mutable_job();
  record.set_attempts(record.attempts() + 1);
  job.clear_workers();
  for (const auto& [worker, gpu] : seats) {
    *record.mutable_attempt()->add_workers() = *worker;
    if (gpu != nullptr) record.mutable_attempt()->add_gpus(gpu->uuid());
    job.add_workers(worker->name());
  }
  *record.mutable_attempt()->mutable_start_time() = ToTimestamp(now_);
  record.mutable_attempt()->mutable_passed_jobs()->Assign(passed.begin(), passed.end());
  OpenAttempt(record, /*adopted=*/false);
  if (!record.has_train()) return SetState(record, v1::Job::PREPARING, "reading the data");
  if (!job.has_start_time()) *job.mutable_start_time() = ToTimestamp(now_);
  if (seats[0].gpu != nullptr) {
    // One rank alone sums nothing with NCCL.
    const bool has_sums = seats.size() > 1 || record.last_gpus_size() > 1;
    if (has_sums && !record.last_gpus().empty() && !AreLastGpus(record, seats)) {
      Warn(job.id(), absl::StrCat("attempt ", record.attempts(),
                                  " does not have the same GPUs as the one before, so the job's "
                                  "sums may round differently from here on"));
    }
    *record.mutable_last_gpus() = record.attempt().gpus();
  }
  const v1::WorkerInfo& first = *seats[0].worker;
  if (job.spec().resources().device() == "auto" && !seats[0].gpu && first.has_unusable_gpus()) {
    Warn(job.id(), absl::StrCat("training on the CPU of worker ", Quoted(first.name()), ", since ",
                                first.why_no_gpus()));
  }
  const std::string work =
      job.spec().has_apply() ? "applies the model"
                             : absl::StrCat("trains from step ", job.progress().last_step().step(),
                                            " to ", job.progress().total_steps());
  SetState(
      record, v1::Job::RUNNING,
      absl::StrCat("attempt ", record.attempts(), " ", work, " on ", FormatRanks(job.plan()),
                   ", with the workers ",
                   absl::StrJoin(std::set(job.workers().begin(), job.workers().end()), ", "),
                   passed.empty() ? ""
                                  : absl::StrCat(", until job ", passed[0],
                                                 " or another that it has overtaken needs them")));
}

void StateMachine::ConsiderGrowing(v1::JobRecord& record, Running& running) {
  const auto& workers = record.attempt().workers();
  if (!record.has_train() || workers.size() == record.job().spec().resources().ranks()) return;
  const FairShares::User& owner = shares_.Of(record.job().owner());
  Demand demand =
      DemandWithin(record, owner.quota == 0 ? INT_MAX : owner.quota - owner.held + workers.size());
  std::vector<Vacancy> vacancies = Vacancies([&](int64_t id) { return id != record.job().id(); });
  std::erase_if(vacancies, [](const Vacancy& vacancy) { return vacancy.is_doubtful; });
  if (demand.ranks <= workers.size() || SeatsFor(demand, vacancies).size() <= workers.size()) {
    return running.could_grow_since.reset();
  }
  if (!running.could_grow_since) running.could_grow_since = now_;
  if (now_ - *running.could_grow_since < kBeforeGrowing) return;
  if (std::exchange(running.refused_vacancies, FingerprintOf(vacancies)) ==
      FingerprintOf(vacancies)) {
    return;
  }
  const absl::StatusOr<Seating> seating = FindSeating(record, vacancies, demand);
  if (!seating.ok() || seating->seats.size() <= workers.size()) return;
  RequestStop(record, absl::StrCat("growing to ", seating->seats.size(), " ranks"),
              cause::kResized);
}

absl::Status StateMachine::TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared) {
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(BuiltProgram built, BuildProgram(job.spec(), prepared));
  // A job that goes on cannot change how it began.
  if (record.furthest_step() == 0 && !job.has_plan()) {
    GM_RETURN_IF_ERROR(CheckStart(job.spec(), prepared, built.program));
  }
  // A wrong layout is refused now, not after the wait for slots.
  GM_ASSIGN_OR_RETURN(CostedPlan costed, MakePlan(job.spec(), prepared.data(), built.program, {}));
  job.mutable_layers()->Assign(built.layers.begin(), built.layers.end());
  *record.mutable_train()->mutable_data() = prepared.data();
  *record.mutable_train()->mutable_program() = std::move(built.program);
  record.set_program_fingerprint(prepared.program_fingerprint());
  job.mutable_progress()->set_total_steps(BatchSchedule(job.spec(), prepared.data()).last_step());
  for (const std::string& warning : prepared.data().warnings()) Warn(job.id(), warning);
  for (const std::string& warning : built.warnings) Warn(job.id(), warning);
  if (!job.check_only()) {
    const std::string split = absl::StrCat(
        " for training and ", FormatCount(prepared.data().eval_rows()), " for evaluation");
    Requeue(record, absl::StrCat("prepared ", Counted(prepared.data().train_rows(), "row"),
                                 job.spec().has_apply() ? "" : split));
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
  if (!result->weights_digest.empty()) {
    record.mutable_train()->mutable_data()->set_weights_digest(result->weights_digest);
  }
  job.mutable_checkpoints()->Assign(result->checkpoints.begin(), result->checkpoints.end());

  v1::Progress& progress = *job.mutable_progress();
  const int64_t step = result->position.step();
  progress.set_total_steps(
      BatchSchedule(job.spec(), record.train().data(), result->position).last_step());
  const int64_t undone = std::max<int64_t>(0, progress.last_step().step() - step);
  progress.set_useful_seconds(
      std::max(0.0, progress.useful_seconds() - undone * progress.seconds_per_step()));
  if (step > 0 || progress.has_last_step()) progress.mutable_last_step()->set_step(step);
  EraseIf(*progress.mutable_evaluations(),
          [&](const v1::EvalRecord& evaluation) { return evaluation.step() > step; });
}

}  // namespace gradmesh::coordinator
