#include "coordinator/state_machine.h"

#include "tests/unit/reports.h"

namespace gradmesh::coordinator {
namespace {

class StateMachineTest : public testing::Test {
 protected:
  void Hear(const v1::WorkerReport& report) {
    machine_.Report(report, now_);
    machine_.Advance(now_);
  }

  void Submit(int64_t id, int ranks) {
    v1::JobRecord record;
    record.mutable_job()->set_id(id);
    *record.mutable_job()->mutable_spec() = SmallJob({{"resources.ranks", absl::StrCat(ranks)}});
    machine_.Admit(record, now_);
    machine_.Advance(now_);
  }

  // Job 1 trains with rank 0 on the worker a, and rank 1 on b.
  void StartOnTwoWorkers() {
    Hear(Heartbeat("a"));
    Hear(Heartbeat("b"));
    Submit(1, 2);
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
  StateMachine machine_{{.worker_timeout = absl::Hours(1)}};
};

TEST_F(StateMachineTest, OneWorkerLaunchesAndEachAnswersForItsRanks) {
  StartOnTwoWorkers();
  const v1::Assignment a = machine_.OrdersFor("a").assignments(0);
  const v1::Assignment b = machine_.OrdersFor("b").assignments(0);
  EXPECT_THAT(a.ranks(), ElementsAre(0));
  EXPECT_THAT(b.ranks(), ElementsAre(1));
  EXPECT_EQ(a.lease_addresses_size(), 2);
  EXPECT_THAT(b.lease_addresses(), IsEmpty());
  EXPECT_EQ(JobOf(1).progress().total_steps(), 6);
}

TEST_F(StateMachineTest, AJobSucceedsOnlyOnceAllRanksHaveFinishedAndItsModelIsPublished) {
  StartOnTwoWorkers();
  HearTrained("a", 2, 0);
  HearTrained("a", 2, 0);
  HearTrained("a", 2, 1);  // Not its rank.
  HearTrained("b", 1, 1);  // Not the current attempt.
  EXPECT_THAT(machine_.TakeEffects().finished, IsEmpty());
  HearTrained("b", 2, 1);
  const std::vector<v1::AttemptId> finished = machine_.TakeEffects().finished;
  ASSERT_EQ(finished.size(), 1);
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  machine_.Conclude(finished[0], absl::OkStatus(), now_);
  EXPECT_EQ(JobOf(1).state(), v1::Job::SUCCEEDED);
  EXPECT_THAT(machine_.Cancel(1, now_),
              FailsWith(absl::StatusCode::kFailedPrecondition, "already succeeded"));
}

TEST_F(StateMachineTest, ASilentWorkerIsNamedAndTheOthersAreToldToStop) {
  StartOnTwoWorkers();
  now_ += absl::Minutes(59);
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  now_ += absl::Minutes(2);
  Hear(Heartbeat("a"));
  EXPECT_THAT(JobOf(1).failure().message(), AllOf(HasSubstr(R"(worker "b")"), HasSubstr("lost")));
  EXPECT_THAT(machine_.OrdersFor("a").assignments(), IsEmpty());
}

TEST_F(StateMachineTest, SlotsAreFreeOnlyOnceTheirRanksAreGone) {
  Hear(Heartbeat("a"));
  Submit(1, 1);
  v1::WorkerReport busy = Heartbeat("a");
  AddAttempt(busy, 1, 1).set_slots(1);
  Hear(busy);
  ASSERT_THAT(machine_.Cancel(1, now_), IsOk());
  Submit(2, 1);
  EXPECT_THAT(JobOf(2).reason(),
              HasSubstr("needs 1 slot on one host, and the most that are free is 0"));
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::PREPARING);
}

TEST_F(StateMachineTest, SmallJobsWaitBehindALargeOneButNotBehindAnImpossibleOne) {
  Hear(Heartbeat("a", 2));
  for (const auto& [id, ranks] : {std::pair{1, 3}, {2, 1}, {3, 2}}) {
    Submit(id, ranks);
    Hear(PreparedBy(Heartbeat("a", 2), id));
  }
  Submit(4, 1);
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("the largest host has"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(3).reason(),
              HasSubstr("needs 2 slots on one host, and the most that are free"));
  EXPECT_THAT(JobOf(4).reason(), HasSubstr("behind earlier jobs"));
}

TEST_F(StateMachineTest, ARestartGivesTheSameOrdersAndAFullTimeout) {
  StartOnTwoWorkers();
  StateMachine restarted({.worker_timeout = absl::Hours(1)});
  restarted.Admit(machine_.jobs().at(1), now_ + absl::Hours(5));
  restarted.Advance(now_ + absl::Hours(6));
  EXPECT_NE(restarted.OrdersRevision("b"), 0);
  EXPECT_EQ(restarted.OrdersRevision("b"), machine_.OrdersRevision("b"));
}

}  // namespace
}  // namespace gradmesh::coordinator
