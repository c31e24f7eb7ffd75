#ifndef GRADMESH_TESTS_UNIT_STATE_MACHINE_FIXTURE_H_
#define GRADMESH_TESTS_UNIT_STATE_MACHINE_FIXTURE_H_

#include "coordinator/state_machine.h"
#include "tests/unit/reports.h"

namespace gradmesh::coordinator {

// This fixture drives a state machine with reports and a clock of its own.
class StateMachineTest : public testing::Test {
 protected:
  void Advance() {
    do {
      machine_.Advance(now_);
      effects_ = machine_.TakeEffects();
      for (const int64_t id : effects_.rewinds) machine_.Rewound(id, Rewinding());
    } while (!effects_.rewinds.empty());
  }

  void Hear(const v1::WorkerReport& report) {
    ASSERT_THAT(machine_.Report(report, now_), IsOk());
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
    machine_.Admit(record, now_);
    Advance();
  }

  void HearFailure(const std::string& worker, int64_t job, int rank, v1::Outcome::Blame blame,
                   const std::string& message) {
    v1::WorkerReport report = Heartbeat(worker);
    v1::Outcome& outcome =
        *AddAttempt(report, job, machine_.jobs().at(job).attempts()).add_outcomes();
    outcome.set_rank(rank);
    outcome.set_blame(blame);
    outcome.mutable_failure()->set_message(message);
    Hear(report);
  }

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

  const v1::Job& JobOf(int64_t id) { return machine_.jobs().at(id).job(); }

  absl::Time now_ = absl::FromUnixSeconds(1000);
  StateMachine machine_{{.worker_timeout = absl::Minutes(5)}};
  Effects effects_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_TESTS_UNIT_STATE_MACHINE_FIXTURE_H_
