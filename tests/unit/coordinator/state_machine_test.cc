#include "tests/unit/coordinator/state_machine_fixture.h"

namespace gradmesh::coordinator {
namespace {

TEST_F(StateMachineTest, OneWorkerLaunchesAndEachAnswersForItsRanks) {
  StartOnTwoWorkers();
  const v1::Assignment a = AssignedTo("a").assignments(0);
  const v1::Assignment b = AssignedTo("b").assignments(0);
  EXPECT_THAT(a.ranks(), ElementsAre(0));
  EXPECT_THAT(b.ranks(), ElementsAre(1));
  EXPECT_EQ(a.rank_addresses_size(), 2);
  EXPECT_THAT(b.rank_addresses(), IsEmpty());
  EXPECT_EQ(JobOf(1).progress().total_steps(), 6);
}

TEST_F(StateMachineTest, AJobSucceedsOnlyOnceAllRanksHaveFinishedAndItsModelIsPublished) {
  StartOnTwoWorkers();
  HearTrained("a", 2, 0);
  HearTrained("a", 2, 0);
  HearTrained("a", 2, 1);  // Rank 1 does not run on a.
  HearTrained("b", 1, 1);  // Attempt 1 has ended.
  EXPECT_THAT(effects_.publications, IsEmpty());
  HearTrained("b", 2, 1);
  const std::vector<v1::AttemptId> finished = effects_.publications;
  ASSERT_EQ(finished.size(), 1);
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  machine_.Published(finished[0], absl::OkStatus());
  EXPECT_EQ(JobOf(1).state(), v1::Job::SUCCEEDED);
  EXPECT_THAT(machine_.Cancel(1),
              FailsWith(absl::StatusCode::kFailedPrecondition, "already succeeded"));
}

TEST_F(StateMachineTest, ASilentWorkerIsNamedAndTheOthersAreToldToStop) {
  StartOnTwoWorkers();
  now_ += absl::Minutes(4);
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  now_ += absl::Minutes(2);
  Hear(Heartbeat("a"));
  EXPECT_THAT(JobOf(1).warnings(),
              testing::Contains(AllOf(HasSubstr(R"(worker "b")"), HasSubstr("lost"))));
  EXPECT_THAT(AssignedTo("a").assignments(), IsEmpty());
}

TEST_F(StateMachineTest, SlotsAreFreeOnlyOnceTheirRanksAreGone) {
  Hear(Heartbeat("a"));
  Submit(1, 1);
  v1::WorkerReport busy = Heartbeat("a");
  AddAttempt(busy, 1, 1).set_slots(1);
  Hear(busy);
  ASSERT_THAT(machine_.Cancel(1), IsOk());
  Submit(2, 1);
  EXPECT_THAT(JobOf(2).reason(), HasSubstr("needs 1 slot, but none is free"));
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::PREPARING);
}

TEST_F(StateMachineTest, ASmallJobPassesALargeOneAndThenMakesRoomForIt) {
  Hear(Heartbeat("a", 2));
  for (const auto& [id, ranks] : {std::pair{1, 3}, {2, 1}, {3, 2}}) {
    Submit(id, ranks);
    Hear(PreparedBy(Heartbeat("a", 2), id));
  }
  EXPECT_THAT(JobOf(3).reason(), HasSubstr("needs 2 slots, but only 1 is free"));
  Submit(4, 1);
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("the cluster has 2"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(3).reason(), HasSubstr("needs 2 slots, but none is free"));
  EXPECT_EQ(JobOf(4).state(), v1::Job::PREPARING);
  ASSERT_THAT(machine_.Cancel(2), IsOk());
  Advance();
  Advance();
  EXPECT_EQ(JobOf(3).state(), v1::Job::RUNNING);
  EXPECT_EQ(JobOf(4).restarts_by_cause().at("preempted"), 1);
}

TEST_F(StateMachineTest, AHigherPriorityStopsNoMoreJobsThanItMust) {
  Hear(Heartbeat("a", 7));
  for (const auto& [id, ranks] : {std::pair{1, 2}, {2, 3}, {3, 1}, {4, 3}}) {
    Submit(id, ranks, {{"resources.priority", id == 4 ? "1" : "0"}});
    Hear(PreparedBy(Heartbeat("a", 7), id));
  }
  Advance();
  EXPECT_EQ(JobOf(4).state(), v1::Job::RUNNING);
  EXPECT_EQ(JobOf(2).state(), v1::Job::QUEUED);
  for (const int id : {1, 3}) EXPECT_THAT(JobOf(id).restarts_by_cause(), IsEmpty());
}

v1::WorkerReport WithGpu(const std::string& name, const std::string& model, int64_t bytes) {
  v1::WorkerReport report = Heartbeat(name);
  v1::Gpu& gpu = *report.mutable_worker()->add_gpus();
  gpu.set_uuid(name);
  gpu.set_model(model);
  gpu.set_memory_bytes(bytes);
  return report;
}

TEST_F(StateMachineTest, AJobWaitsForABusyGpuThatItFitsAndForItsModel) {
  const v1::WorkerReport large = WithGpu("large", "NVIDIA H100", 80'000'000'000);
  const v1::WorkerReport small = WithGpu("small", "Tesla T4", 100);
  Hear(large);
  Submit(1, 1, {{"resources.gpu_model", "h100"}});
  Hear(PreparedBy(large, 1));
  Hear(small);
  Submit(2, 1);
  Hear(PreparedBy(small, 2));
  Submit(3, 1, {{"resources.gpu_model", "A100"}});
  Hear(PreparedBy(small, 3));
  EXPECT_THAT(JobOf(1).workers(), ElementsAre("large"));
  EXPECT_THAT(JobOf(2).reason(), HasSubstr("1 GPU with more memory than 100"));
  EXPECT_THAT(JobOf(3).reason(), HasSubstr(R"(of the model "A100", and the cluster has 0)"));
  ASSERT_THAT(machine_.Cancel(1), IsOk());
  Hear(large);
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(2).workers(), ElementsAre("large"));
}

TEST_F(StateMachineTest, JobsShareAHostOnlyAsFarAsItsMemoryGoes) {
  const Settings wide = {{"model.layers.0.embedding.input_dim", "1000000"}};
  v1::WorkerReport worker = Heartbeat("a", 4);
  worker.mutable_worker()->set_memory_bytes(120'000'000);
  Hear(worker);
  for (const int id : {1, 2, 3}) {
    Submit(id, 1, wide);
    Hear(PreparedBy(worker, id));
  }
  EXPECT_EQ(JobOf(2).state(), v1::Job::RUNNING);
  EXPECT_THAT(JobOf(3).reason(), HasSubstr("1 slot with 48"));
  ASSERT_THAT(machine_.Cancel(1), IsOk());
  Advance();
  EXPECT_EQ(JobOf(3).state(), v1::Job::RUNNING);
}

TEST_F(StateMachineTest, AUsersSmallJobsLeaveTheQuotaThatTheirLargeOneWaitsToUse) {
  Hear(Heartbeat("a", 3));
  Submit(1, 2, {}, "other");
  Hear(PreparedBy(Heartbeat("a", 3), 1));
  v1::Account account;
  account.set_share(1);
  account.set_quota(2);
  machine_.SetEntitlement(account);
  Submit(2, 2);
  Hear(PreparedBy(Heartbeat("a", 3), 2));
  Submit(3, 1);
  EXPECT_THAT(JobOf(2).reason(), HasSubstr("first in line"));
  EXPECT_THAT(JobOf(3).reason(), HasSubstr("with 2 kept for an earlier job"));
}

TEST_F(StateMachineTest, AnElasticJobPreemptsAsManyAsItsMemoryNeeds) {
  std::vector<v1::WorkerReport> workers;
  for (const char* name : {"a", "b", "c", "d"}) {
    v1::WorkerInfo& info = *workers.emplace_back(Heartbeat(name)).mutable_worker();
    info.set_host(name);
    info.set_address(name);
    info.set_memory_bytes(20'000'000);
    Hear(workers.back());
  }
  for (int id = 1; id <= 3; ++id) {
    Submit(id, 1);
    Hear(PreparedBy(workers[id - 1], id));
  }
  Submit(5, 4,
         {{"resources.min_ranks", "1"},
          {"resources.priority", "1"},
          {"model.layers.0.embedding.input_dim", "1000000"}});
  Hear(PreparedBy(workers[3], 5));
  Hear(workers[3]);
  for (int round = 0; round < 3; ++round, now_ += absl::Milliseconds(400)) Advance();
  EXPECT_EQ(JobOf(5).state(), v1::Job::RUNNING) << JobOf(5).reason();
  EXPECT_EQ(JobOf(5).workers_size(), 3);
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
}

TEST_F(StateMachineTest, NobodyIsPreemptedForAJobThatIsLargerThanTheCluster) {
  Hear(Heartbeat("a"));
  Submit(1, 1);
  Hear(PreparedBy(Heartbeat("a"), 1));
  Submit(2, 2, {{"resources.priority", "1"}});
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
}

TEST_F(StateMachineTest, ProcessesThatNeverEndHoldUpTheQueueOnlyForAWhile) {
  v1::WorkerReport stuck = Heartbeat("a", 3);
  Hear(stuck);
  Submit(1, 3);
  AddAttempt(stuck, 99, 1).set_slots(1);
  Hear(PreparedBy(stuck, 1));
  Submit(2, 1);
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("being freed"));
  EXPECT_EQ(JobOf(2).state(), v1::Job::QUEUED);
  now_ += absl::Minutes(2);
  Hear(stuck);
  EXPECT_EQ(JobOf(2).state(), v1::Job::PREPARING);
}

TEST_F(StateMachineTest, ARestartGivesTheSameAssignmentsAndAFullTimeout) {
  StartOnTwoWorkers();
  StateMachine restarted({.worker_timeout = absl::Minutes(5)});
  restarted.SetTime(now_ + absl::Hours(5));
  restarted.Admit(machine_.jobs().Snapshot(1).WithProgram());
  restarted.SetTime(now_ + absl::Hours(5) + absl::Minutes(5));
  restarted.Advance();
  EXPECT_NE(restarted.assignments().RevisionFor("b"), 0);
  EXPECT_EQ(restarted.assignments().RevisionFor("b"), machine_.assignments().RevisionFor("b"));
}

TEST_F(StateMachineTest, TheJobsOwnErrorIsTheCauseEvenIfItsEchoComesFirst) {
  StartOnTwoWorkers();
  now_ += absl::Milliseconds(100);
  HearFailure("a", 1, 0, v1::Outcome::EXCHANGE, "an echo");
  HearFailure("b", 1, 1, v1::Outcome::JOB, "the cause");
  EXPECT_EQ(JobOf(1).state(), v1::Job::FAILED);
  EXPECT_EQ(JobOf(1).failure().message(), "the cause");
}

TEST_F(StateMachineTest, RetriesBackOffUpToALimitThatProgressResets) {
  Hear(Heartbeat("a"));
  Submit(1, 1, {{"recovery.max_retries", "3"}});
  Hear(PreparedBy(Heartbeat("a"), 1));
  const auto seconds_until_retry = [&] {
    HearFailure("a", 1, 0, v1::Outcome::DEATH, "died");
    int seconds = 0;
    for (Hear(Heartbeat("a")); JobOf(1).state() == v1::Job::QUEUED; Hear(Heartbeat("a"))) {
      now_ += absl::Seconds(1);
      ++seconds;
    }
    return seconds;
  };
  for (const int seconds : {0, 1, 2}) EXPECT_EQ(seconds_until_retry(), seconds);
  HearStep("a", 1);
  for (const int seconds : {0, 1, 2}) EXPECT_EQ(seconds_until_retry(), seconds);
  Effects::Commit commit;
  commit.attempt.set_job(1);
  commit.attempt.set_number(RecordOf(1).attempts());
  machine_.Committed(commit, v1::Checkpoint());
  for (const int seconds : {0, 1, 2}) EXPECT_EQ(seconds_until_retry(), seconds);
  seconds_until_retry();
  EXPECT_THAT(JobOf(1).failure().message(),
              AllOf(HasSubstr("died"), HasSubstr("failure 4 in a row")));
}

TEST_F(StateMachineTest, AWorkerWhereSeveralJobsKeepFailingIsSetAside) {
  for (int id = 1; id <= 3; ++id) {
    Hear(Heartbeat("a"));
    Submit(id, 1, {{"recovery.max_retries", "0"}});
    HearFailure("a", id, 0, v1::Outcome::HOST, "a broken disk");
  }
  Hear(Heartbeat("a"));
  Submit(4, 1);
  EXPECT_THAT(JobOf(4).reason(), HasSubstr(R"(worker "a" is set aside)"));
  now_ += absl::Minutes(11);
  Hear(Heartbeat("a"));
  EXPECT_EQ(JobOf(4).state(), v1::Job::PREPARING);
}

TEST_F(StateMachineTest, GrowingWaitsLongerForAWorkerEachTimeThatItComesBack) {
  StartOnTwoWorkers({{"resources.min_ranks", "1"}});
  std::string id = "b";
  int before = 0;
  for (int visit = 1; visit <= 4; ++visit) {
    HearStep("a", visit);
    v1::WorkerReport b = Heartbeat("b");
    b.mutable_worker()->set_id(id);
    b.set_leaving(true);
    Hear(b);
    Hear(Heartbeat("a"));
    ASSERT_THAT(JobOf(1).workers(), ElementsAre("a"));
    b.set_leaving(false);
    b.mutable_worker()->set_id(id += "+");
    int seconds = 0;
    for (; JobOf(1).workers_size() == 1; ++seconds, now_ += absl::Seconds(1)) {
      Hear(Heartbeat("a"));
      Hear(b);
    }
    EXPECT_GT(seconds, std::exchange(before, seconds));
  }
}

TEST_F(StateMachineTest, AResizeKeepsTheModelAxisAndWaitsIfNothingFits) {
  Hear(Heartbeat("a", 1));
  Submit(1, 6, {{"resources.min_ranks", "1"}, {"layout.mesh", "{data: 3, model: 2}"}});
  Hear(PreparedBy(Heartbeat("a", 1), 1));
  Hear(Heartbeat("a", 1));
  EXPECT_THAT(JobOf(1).reason(), HasSubstr("needs 2 slots"));
  v1::WorkerReport small = Heartbeat("a", 3);
  small.mutable_worker()->set_memory_bytes(100);
  Hear(small);
  EXPECT_THAT(JobOf(1).reason(),
              AllOf(HasSubstr("waiting for more workers"), HasSubstr("does not fit")));
  Hear(Heartbeat("a", 5));
  EXPECT_EQ(JobOf(1).plan().mesh().data(), 2);
  EXPECT_EQ(JobOf(1).plan().mesh().model(), 2);
}

TEST_F(StateMachineTest, AJobDoesNotStopToGrowOntoAWorkerThatIsTooSmall) {
  Hear(Heartbeat("a"));
  Submit(1, 2, {{"resources.min_ranks", "1"}});
  Hear(PreparedBy(Heartbeat("a"), 1));
  v1::WorkerReport small = Heartbeat("b");
  small.mutable_worker()->set_memory_bytes(100);
  for (int second = 0; second < 5; ++second, now_ += absl::Seconds(1)) {
    v1::WorkerReport large = Heartbeat("a");
    large.mutable_worker()->set_memory_bytes(1'000'000);
    Hear(large);
    Hear(small);
  }
  EXPECT_EQ(JobOf(1).state(), v1::Job::RUNNING);
  EXPECT_EQ(RecordOf(1).attempts(), 2);
}

TEST_F(StateMachineTest, AStandstillOfTheCoordinatorDelaysTimeoutsWithoutResettingThem) {
  Hear(Heartbeat("a"));
  for (int round = 0; round < 4; ++round) {
    EXPECT_EQ(machine_.ledger().Capacity().size(), 1);
    now_ += absl::Hours(5) + absl::Seconds(80);
    machine_.Postpone(absl::Hours(5));
    Advance();
  }
  EXPECT_THAT(machine_.ledger().Capacity(), IsEmpty());
}

TEST_F(StateMachineTest, TheActivityOnAGpuLeavesOutTheStepsThatWarmUp) {
  const v1::WorkerReport idle = WithGpu("a", "NVIDIA H100", 80'000'000'000);
  Hear(idle);
  Submit(1, 1);
  Hear(PreparedBy(idle, 1));
  const auto activity_after = [&](int steps, double exchange_seconds) {
    v1::WorkerReport report = idle;
    v1::RankActivity& activity = *AddAttempt(report, 1, 2).add_statuses()->mutable_activity();
    activity.set_steps(steps);
    activity.set_exchange_seconds(exchange_seconds);
    Hear(report);
    return machine_.Describe(1).progress().ranks();
  };
  EXPECT_THAT(activity_after(1, 8), IsEmpty());
  EXPECT_THAT(activity_after(5, 10), IsEmpty());
  const auto steady = activity_after(25, 11);
  ASSERT_EQ(steady.size(), 1);
  EXPECT_EQ(steady[0].steps(), 20);
  EXPECT_EQ(steady[0].exchange_seconds(), 1);
}

}  // namespace
}  // namespace gradmesh::coordinator
