// These tests hold back the answers to effects, and deliver them after the job has moved on.

#include "tests/unit/coordinator/state_machine_fixture.h"

namespace gradmesh::coordinator {
namespace {

using testing::Contains;
using testing::Not;
using testing::SizeIs;

class LateAnswersTest : public StateMachineTest {
 protected:
  // Returns the job's request for a plan, which stays unanswered.
  Effects::Plan SubmitAndHoldPlan(int64_t id, int ranks, const v1::WorkerReport& worker,
                                  const Settings& settings = {}) {
    Submit(id, ranks, settings);
    held_ = {Work::kPlans};
    Hear(PreparedBy(worker, id));
    held_ = {};
    CHECK_EQ(effects_.plans.size(), 1);
    return effects_.plans[0];
  }

  void StartOnOneWorker() {
    Hear(Heartbeat("a"));
    Submit(1, 1);
    Hear(PreparedBy(Heartbeat("a"), 1));
  }

  v1::WorkerReport CheckpointReport(int step) const {
    v1::WorkerReport report = StepReport("a", step);
    report.mutable_attempts(0)->add_saved()->mutable_state()->mutable_position()->set_step(step);
    return report;
  }

  static v1::Checkpoint CheckpointOf(int step) {
    v1::Checkpoint checkpoint;
    checkpoint.set_step(step);
    return checkpoint;
  }
};

TEST_F(LateAnswersTest, AJobKeepsItsSlotsWhileItIsPlannedAndOthersUseTheRest) {
  const v1::WorkerReport worker = Heartbeat("a", 3);
  Hear(worker);
  const Effects::Plan plan = SubmitAndHoldPlan(1, 2, worker);
  for (const int id : {2, 3}) {
    Submit(id, 1);
    Hear(PreparedBy(worker, id));
  }
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(3).reason(), HasSubstr("waiting behind job 1"));
  Answer(machine_, plan);
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(2).restarts_by_cause(), IsEmpty());
}

TEST_F(LateAnswersTest, ALongPlanIsOvertakenAndThenTakesItsSlotsBack) {
  const v1::WorkerReport worker = Heartbeat("a", 2);
  Hear(worker);
  const Effects::Plan plan = SubmitAndHoldPlan(1, 2, worker);
  Submit(2, 1);
  EXPECT_EQ(JobOf(2).state(), v1::Job::QUEUED);
  now_ += absl::Seconds(3);
  Hear(worker);
  Hear(PreparedBy(worker, 2));
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("planning"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  Answer(machine_, plan);
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  EXPECT_EQ(JobOf(2).restarts_by_cause().at("preempted"), 1);
}

TEST_F(LateAnswersTest, ALongPlanKeepsItsOwnersQuota) {
  const v1::WorkerReport worker = Heartbeat("a", 4);
  Hear(worker);
  v1::Account owner;
  owner.set_share(1);
  owner.set_quota(2);
  machine_.SetEntitlement(owner);
  const Effects::Plan plan = SubmitAndHoldPlan(1, 2, worker);
  now_ += absl::Seconds(3);
  Hear(worker);
  Submit(2, 1);
  EXPECT_THAT(JobOf(2).reason(), HasSubstr("2 kept for an earlier job"));
  Answer(machine_, plan);
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
}

TEST_F(LateAnswersTest, AnElasticJobDoesNotGrowIntoTheSlotsOfALongPlan) {
  Hear(Heartbeat("a"));
  Submit(1, 2, {{"resources.min_ranks", "1"}});
  Hear(PreparedBy(Heartbeat("a"), 1));
  Hear(Heartbeat("a"));
  ASSERT_THAT(JobOf(1).workers(), ElementsAre("a"));
  ASSERT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  Hear(Heartbeat("b"));
  const Effects::Plan plan = SubmitAndHoldPlan(2, 1, Heartbeat("b"));
  for (int second = 0; second < 6; ++second, now_ += absl::Seconds(1)) {
    Hear(Heartbeat("a"));
    Hear(Heartbeat("b"));
  }
  Answer(machine_, plan);
  Advance();
  EXPECT_THAT(JobOf(1).restarts_by_cause(), IsEmpty());
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
}

TEST_F(LateAnswersTest, AnElasticJobTakesBackAllThatItLentDuringALongPlan) {
  const v1::WorkerReport worker = Heartbeat("a", 3);
  Hear(worker);
  const Effects::Plan plan = SubmitAndHoldPlan(1, 3, worker, {{"resources.min_ranks", "1"}});
  now_ += absl::Seconds(3);
  Hear(worker);
  Submit(2, 1);
  Hear(PreparedBy(worker, 2));
  ASSERT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  Answer(machine_, plan);
  Advance();
  EXPECT_THAT(JobOf(1).workers(), SizeIs(3));
  EXPECT_EQ(JobOf(2).restarts_by_cause().at("preempted"), 1);
}

TEST_F(LateAnswersTest, AnElasticJobThatDoesNotFitAllThatItLentStartsOnFewerRanks) {
  v1::WorkerReport large = Heartbeat("a", 2);
  large.mutable_worker()->set_memory_bytes(1'000'000'000);
  v1::WorkerReport small = Heartbeat("b", 2);
  small.mutable_worker()->set_memory_bytes(100);
  Hear(large);
  Submit(1, 4, {{"resources.min_ranks", "2"}});
  Hear(small);
  held_ = {Work::kPlans};
  Hear(PreparedBy(large, 1));
  const std::vector<Effects::Plan> plans = effects_.plans;
  ASSERT_THAT(plans, SizeIs(1));
  held_ = {};
  now_ += absl::Seconds(3);
  Hear(large);
  Hear(small);
  ASSERT_THAT(JobOf(1).reason(), HasSubstr("planning"));
  Answer(machine_, plans[0]);
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(1).workers(), ElementsAre("a", "a"));
}

TEST_F(LateAnswersTest, AJobThatPassedAReservationYieldsTheWorkerThatThePlanNeeds) {
  v1::WorkerReport small = Heartbeat("a");
  small.mutable_worker()->set_memory_bytes(100);
  v1::WorkerReport large = Heartbeat("b");
  large.mutable_worker()->set_memory_bytes(1'000'000'000);
  Hear(small);
  const Effects::Plan plan = SubmitAndHoldPlan(1, 1, small);
  Hear(large);
  Submit(2, 1);
  Hear(PreparedBy(large, 2));
  ASSERT_THAT(JobOf(2).workers(), ElementsAre("b"));
  ASSERT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  Answer(machine_, plan);
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(1).workers(), ElementsAre("b"));
}

TEST_F(LateAnswersTest, AHungRewindLetsOthersPassAndIsNotRepeatedAfterAPause) {
  Hear(Heartbeat("a"));
  Submit(1, 1);
  held_ = {Work::kRewinds};
  Hear(PreparedBy(Heartbeat("a"), 1));
  ASSERT_THAT(effects_.rewinds, SizeIs(1));
  ASSERT_THAT(machine_.Pause(1), IsOk());
  ASSERT_THAT(machine_.Resume(1), IsOk());
  Advance();
  EXPECT_THAT(effects_.rewinds, IsEmpty());
  Submit(2, 1);
  now_ += absl::Seconds(3);
  Hear(Heartbeat("a"));
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("waiting for the storage"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::PREPARING);
}

TEST_F(LateAnswersTest, PausingOrCancellingStopsPlanningAndItsAnswerIsIgnored) {
  Hear(Heartbeat("a"));
  const Effects::Plan stale = SubmitAndHoldPlan(1, 1, Heartbeat("a"));
  held_ = {Work::kPlans};
  ASSERT_THAT(machine_.Pause(1), IsOk());
  Advance();
  EXPECT_THAT(effects_.planning_stops, Contains(1));
  ASSERT_THAT(machine_.Resume(1), IsOk());
  Advance();
  const std::vector<Effects::Plan> again = effects_.plans;
  ASSERT_THAT(again, SizeIs(1));
  machine_.Planned(stale, absl::CancelledError());
  Advance();
  EXPECT_EQ(JobOf(1).state(), v1::Job::QUEUED);

  ASSERT_THAT(machine_.Cancel(1), IsOk());
  Advance();
  EXPECT_THAT(effects_.planning_stops, Contains(1));
  Advance();
  ASSERT_THAT(machine_.Remove(1), IsOk());
  machine_.Planned(again[0], CostedPlan());
  Advance();
  EXPECT_THAT(AssignedTo("a").assignments(), IsEmpty());
}

TEST_F(LateAnswersTest, TheCompileOfAnEarlierAttemptIsStoppedAndIgnored) {
  Hear(Heartbeat("a"));
  Submit(1, 1);
  held_ = {Work::kCompiles};
  Hear(PreparedBy(Heartbeat("a"), 1));
  const std::vector<Effects::Compile> stale = effects_.compiles;
  ASSERT_THAT(stale, SizeIs(1));
  ASSERT_THAT(machine_.Pause(1), IsOk());
  ASSERT_THAT(machine_.Resume(1), IsOk());
  Advance();
  EXPECT_THAT(effects_.planning_stops, Contains(1));
  machine_.Compiled(stale[0], absl::CancelledError());
  EXPECT_EQ(JobOf(1).state(), v1::Job::PREPARING);
}

TEST_F(LateAnswersTest, APlanForWorkersThatHaveChangedIsNotUsed) {
  Hear(Heartbeat("a"));
  const Effects::Plan plan = SubmitAndHoldPlan(1, 1, Heartbeat("a"));
  v1::WorkerReport larger = Heartbeat("b");
  larger.mutable_worker()->set_threads_per_slot(5);
  machine_.SetDrained("a", true);
  Hear(larger);
  Answer(machine_, plan);
  Advance();
  EXPECT_THAT(JobOf(1).workers(), ElementsAre("b"));
  EXPECT_EQ(JobOf(1).plan().threads(), 5);
}

TEST_F(LateAnswersTest, AJobThatDoesNotFitIsPlannedOnceWhileTheClusterChanges) {
  v1::WorkerReport small = Heartbeat("a");
  small.mutable_worker()->set_memory_bytes(100);
  Hear(small);
  Submit(1, 2, {{"resources.min_ranks", "1"}});
  Hear(PreparedBy(small, 1));
  for (int round = 0; round < 10; ++round, now_ += absl::Seconds(1)) {
    machine_.SetDrained("a", round % 2 == 0);
    Hear(small);
  }
  EXPECT_EQ(JobOf(1).state(), v1::Job::QUEUED);
  EXPECT_EQ(plans_made_, 1);
}

TEST_F(LateAnswersTest, WorkersAndRewindsWaitForTheDatabase) {
  StartOnOneWorker();
  held_ = {Work::kSaves, Work::kRewinds};
  HearFailure("a", 1, 0, v1::Outcome::DEATH, "died");
  ASSERT_THAT(effects_.saves, ElementsAre(1));
  EXPECT_THAT(effects_.rewinds, IsEmpty());
  EXPECT_FALSE(machine_.assignments().AreStored("a"));
  HearStep("a", 1);
  EXPECT_EQ(receipt_.stored(0).records(), 0) << "a restarted coordinator would need the step";

  machine_.Saved(absl::UnavailableError("the disk is full"));
  now_ += absl::Seconds(1);
  Advance();
  ASSERT_THAT(effects_.saves, ElementsAre(1));
  EXPECT_THAT(effects_.rewinds, IsEmpty());
  EXPECT_FALSE(machine_.assignments().AreStored("a"));
  machine_.Saved(absl::OkStatus());
  Advance();
  EXPECT_THAT(effects_.rewinds, SizeIs(1));
  EXPECT_TRUE(machine_.assignments().AreStored("a"));
}

TEST_F(LateAnswersTest, ACheckpointWaitsForTheMetricsBeforeIt) {
  StartOnOneWorker();
  held_ = {Work::kAppends};
  Hear(CheckpointReport(1));
  ASSERT_THAT(effects_.appends, SizeIs(1));
  EXPECT_THAT(effects_.commits, IsEmpty());
  EXPECT_EQ(receipt_.stored(0).records(), 0);
  machine_.Appended(effects_.appends[0], 1);
  Hear(CheckpointReport(1));
  EXPECT_THAT(effects_.commits, SizeIs(1));
  EXPECT_EQ(receipt_.stored(0).records(), 1);
}

TEST_F(LateAnswersTest, ACommitThatEndsAfterACancelIsStillListed) {
  StartOnOneWorker();
  Hear(CheckpointReport(1));
  const std::vector<Effects::Commit> commits = effects_.commits;
  ASSERT_THAT(commits, SizeIs(1));
  ASSERT_THAT(machine_.Cancel(1), IsOk());
  Advance();
  machine_.Committed(commits[0], CheckpointOf(1));
  EXPECT_THAT(JobOf(1).checkpoints(), SizeIs(1));
  EXPECT_THAT(machine_.TakeEffects().saves, ElementsAre(1));
}

TEST_F(LateAnswersTest, AFailedAttemptWaitsForItsCommitButNotForEver) {
  StartOnOneWorker();
  Hear(CheckpointReport(1));
  ASSERT_THAT(effects_.commits, SizeIs(1));
  held_ = {Work::kRewinds};
  HearFailure("a", 1, 0, v1::Outcome::DEATH, "died");
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  now_ += absl::Minutes(1);
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(1).state(), v1::Job::QUEUED);
}

TEST_F(LateAnswersTest, ClientsSeeASuccessOnlyOnceItIsStoredAndFinalized) {
  StartOnOneWorker();
  HearTrained("a", 2, 0);
  machine_.Published(effects_.publications.at(0), absl::OkStatus());
  ASSERT_THAT(machine_.TakeEffects().saves, ElementsAre(1));
  EXPECT_EQ(machine_.Describe(1).state(), v1::Job::RUNNING);
  machine_.Saved(absl::OkStatus());
  ASSERT_THAT(machine_.TakeEffects().finalizations, ElementsAre(1));
  EXPECT_EQ(machine_.Describe(1).state(), v1::Job::RUNNING);
  EXPECT_THAT(machine_.Remove(1), Not(IsOk()));
  machine_.Finalized(1);
  EXPECT_EQ(machine_.Describe(1).state(), v1::Job::SUCCEEDED);
}

}  // namespace
}  // namespace gradmesh::coordinator
