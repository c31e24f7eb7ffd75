#ifndef GRADMESH_TESTS_UNIT_COORDINATOR_STATE_MACHINE_FIXTURE_H_
#define GRADMESH_TESTS_UNIT_COORDINATOR_STATE_MACHINE_FIXTURE_H_

#include "coordinator/state_machine.h"
#include "tests/unit/coordinator/fetched_tasks.h"
#include "tests/unit/coordinator/instant_answers.h"
#include "tests/unit/coordinator/reports.h"

namespace gradmesh::coordinator {

// This fixture drives a state machine with reports and a clock of its own. It answers effects at
// once, except for commits, publications and the kinds that a test holds back.
class StateMachineTest : public testing::Test {
 protected:
  enum class Work { kSaves, kAppends, kRewinds, kCompiles, kPlans };

  // Afterwards `effects_` has the effects that were left unanswered, and the stops of planning.
  void Advance() {
    effects_ = {};
    machine_.SetTime(now_);
    do {
      machine_.Advance();
      Handle(machine_.TakeEffects());
    } while (machine_.is_due());
  }

  void Handle(const Effects& effects) {
    const auto keep = [](const auto& from, auto& to) {
      to.insert(to.end(), from.begin(), from.end());
    };
    const auto answer = [&](Work kind, const auto& from, auto& to, const auto& with) {
      if (held_.contains(kind)) return keep(from, to);
      for (const auto& effect : from) with(effect);
    };
    const auto compute = [&](const auto& effect) { Answer(machine_, effect); };
    plans_made_ += std::ssize(effects.plans);
    keep(effects.commits, effects_.commits);
    keep(effects.publications, effects_.publications);
    keep(effects.planning_stops, effects_.planning_stops);
    answer(Work::kCompiles, effects.compiles, effects_.compiles, compute);
    answer(Work::kPlans, effects.plans, effects_.plans, compute);
    answer(Work::kAppends, effects.appends, effects_.appends, [&](const Effects::Append& append) {
      machine_.Appended(append, append.report->records_size());
    });
    answer(Work::kRewinds, effects.rewinds, effects_.rewinds, [&](const JobSnapshot& job) {
      machine_.Rewound(job.record.job().id(), RewindResult());
    });
    for (const int64_t id : effects.finalizations) machine_.Finalized(id);
    if (held_.contains(Work::kSaves)) {
      effects_.saves.insert(effects.saves.begin(), effects.saves.end());
    } else if (!effects.saves.empty()) {
      machine_.Saved(absl::OkStatus());
    }
  }

  void Hear(const v1::WorkerReport& report) {
    machine_.SetTime(now_);
    const auto receipt = machine_.Report(std::make_shared<const v1::WorkerReport>(report));
    ASSERT_THAT(receipt, IsOk());
    receipt_ = *receipt;
    Advance();
  }

  void Submit(int64_t id, int ranks, Settings settings = {}, const std::string& owner = "") {
    settings.emplace_back("resources.ranks", absl::StrCat(ranks));
    v1::JobRecord record;
    record.mutable_job()->set_id(id);
    record.mutable_job()->set_owner(owner);
    record.mutable_job()->set_state(v1::Job::QUEUED);
    *record.mutable_job()->mutable_spec() = SmallJob(settings);
    record.mutable_job()->set_priority(record.job().spec().resources().priority());
    machine_.SetTime(now_);
    machine_.Admit(record);
    Advance();
  }

  void HearFailure(const std::string& worker, int64_t job, int rank, v1::Outcome::Blame blame,
                   const std::string& message) {
    v1::WorkerReport report = Heartbeat(worker);
    v1::Outcome& outcome = *AddAttempt(report, job, RecordOf(job).attempts()).add_outcomes();
    outcome.set_rank(rank);
    outcome.set_blame(blame);
    outcome.mutable_failure()->set_message(message);
    Hear(report);
  }

  // Returns a report in which job 1's current attempt has reached this step.
  v1::WorkerReport StepReport(const std::string& worker, int step) const {
    v1::WorkerReport report = Heartbeat(worker);
    v1::AttemptReport& attempt = AddAttempt(report, 1, RecordOf(1).attempts());
    attempt.set_first_record(step - 1);
    attempt.add_records()->mutable_step()->set_step(step);
    return report;
  }

  void HearStep(const std::string& worker, int step) { Hear(StepReport(worker, step)); }

  // Job 1 trains with rank 0 on the worker a, and rank 1 on b.
  void StartOnTwoWorkers(const Settings& settings = {}) {
    Hear(Heartbeat("a"));
    Hear(Heartbeat("b"));
    Submit(1, 2, settings);
    Hear(PreparedBy(Heartbeat("a"), 1));
    ASSERT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  }

  void HearTrained(const std::string& worker, int attempt, int rank) {
    v1::WorkerReport report = Heartbeat(worker);
    v1::Outcome& outcome = *AddAttempt(report, 1, attempt).add_outcomes();
    outcome.set_rank(rank);
    outcome.mutable_trained()->set_rank(rank);
    Hear(report);
  }

  const v1::JobRecord& RecordOf(int64_t id) const { return machine_.jobs().records().at(id); }
  const v1::Job& JobOf(int64_t id) const { return RecordOf(id).job(); }
  v1::AssignmentSet AssignedTo(const std::string& worker) const {
    return WithTasks(machine_.assignments(), worker);
  }

  absl::Time now_ = absl::FromUnixSeconds(1000);
  StateMachine machine_{{.worker_timeout = absl::Minutes(5)}};
  std::set<Work> held_;
  Effects effects_;
  v1::ReportReceipt receipt_;
  int64_t plans_made_ = 0;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_TESTS_UNIT_COORDINATOR_STATE_MACHINE_FIXTURE_H_
