// These tests check that a job returns to the GPUs of its latest attempt.

#include "tests/unit/coordinator/state_machine_fixture.h"

namespace gradmesh::coordinator {
namespace {

// Job 1 has its ranks on two GPUs of the host b, which are not the ones that it would get afresh:
// the host a, which joins later, fits it more tightly.
class LastGpusTest : public StateMachineTest {
 protected:
  static v1::WorkerReport Host(const std::string& name, const std::vector<int>& gpus) {
    v1::WorkerReport report = Heartbeat(name, static_cast<int>(gpus.size()));
    report.mutable_worker()->set_host(name);
    report.mutable_worker()->set_address(name);
    for (const int number : gpus) {
      v1::Gpu& gpu = *report.mutable_worker()->add_gpus();
      gpu.set_uuid(absl::StrCat(name, number));
      gpu.set_memory_bytes(80'000'000'000);
    }
    return report;
  }

  void StartOnB(const Settings& settings = {}) {
    Hear(b_);
    Submit(1, 2, settings);
    Hear(PreparedBy(b_, 1));
    Hear(a_);
    ASSERT_THAT(Gpus(), ElementsAre("b0", "b1"));
  }

  // The processes of the attempt go on held their GPUs until b reports again.
  void FailOnB() {
    v1::WorkerReport report = b_;
    v1::AttemptReport& attempt = AddAttempt(report, 1, RecordOf(1).attempts());
    attempt.set_slots(2);
    *attempt.mutable_gpus() = Gpus();
    v1::Outcome& outcome = *attempt.add_outcomes();
    outcome.set_blame(v1::Outcome::DEATH);
    outcome.mutable_failure()->set_message("died");
    Hear(report);
  }

  void PauseAndResume(absl::FunctionRef<void()> meanwhile) {
    ASSERT_THAT(machine_.Pause(1), IsOk());
    Advance();
    ASSERT_EQ(JobOf(1).state(), v1::Job::PAUSED);
    meanwhile();
    ASSERT_THAT(machine_.Resume(1), IsOk());
    Advance();
  }

  google::protobuf::RepeatedPtrField<std::string> Gpus() { return RecordOf(1).attempt().gpus(); }

  int64_t RoundingWarnings() {
    return std::ranges::count_if(JobOf(1).warnings(), [](const std::string& warning) {
      return warning.ends_with("may round differently from here on");
    });
  }

  const v1::WorkerReport a_ = Host("a", {0, 1});
  const v1::WorkerReport b_ = Host("b", {0, 1, 2});
};

TEST_F(LastGpusTest, RecoveryWaitsForItsOwnProcessesToFreeThem) {
  StartOnB();
  FailOnB();
  EXPECT_EQ(JobOf(1).state(), v1::Job::QUEUED);
  Hear(b_);
  EXPECT_THAT(Gpus(), ElementsAre("b0", "b1"));
  EXPECT_EQ(RoundingWarnings(), 0);
}

TEST_F(LastGpusTest, ProcessesThatNeverEndAreLeftBehindWithAWarning) {
  StartOnB();
  FailOnB();
  now_ += absl::Seconds(11);
  Hear(a_);
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1"));
  EXPECT_EQ(RoundingWarnings(), 1);
}

TEST_F(LastGpusTest, AWorkerOnWhichTheJobKeepsFailingIsLeft) {
  StartOnB();
  for (int failure = 0; failure < 2; ++failure) {
    EXPECT_THAT(Gpus(), ElementsAre("b0", "b1"));
    FailOnB();
    now_ += absl::Seconds(1);
    Hear(b_);
    Hear(a_);
  }
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1"));
}

TEST_F(LastGpusTest, APausedJobGetsThemInTheSameOrder) {
  StartOnB();
  PauseAndResume([&] { Hear(Host("b", {2, 1, 0})); });
  EXPECT_THAT(Gpus(), ElementsAre("b0", "b1"));
  EXPECT_EQ(RoundingWarnings(), 0);
}

TEST_F(LastGpusTest, TheJobMovesIfOneIsUnusableAndThenPrefersItsNewOnes) {
  StartOnB();
  PauseAndResume([&] { machine_.SetDrained("b", true); });
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1"));
  PauseAndResume([&] { machine_.SetDrained("b", false); });
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1"));
  EXPECT_EQ(RoundingWarnings(), 1);
}

TEST_F(LastGpusTest, TheJobDoesNotWaitForOneThatAnotherJobHolds) {
  StartOnB();
  PauseAndResume([&] {
    machine_.SetDrained("a", true);
    Submit(2, 1);
    Hear(PreparedBy(b_, 2));
  });
  EXPECT_THAT(Gpus(), ElementsAre("b1", "b2"));
  EXPECT_EQ(RoundingWarnings(), 1);
}

TEST_F(LastGpusTest, AnElasticJobTakesMoreRanksRatherThanTheSameGpus) {
  Hear(a_);
  Submit(1, 3, {{"resources.min_ranks", "2"}});
  Hear(PreparedBy(a_, 1));
  Hear(a_);
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1"));
  PauseAndResume([&] { Hear(b_); });
  EXPECT_THAT(Gpus(), ElementsAre("b0", "b1", "b2"));
  EXPECT_EQ(RoundingWarnings(), 1);
}

TEST_F(LastGpusTest, AJobStaysSpreadOverHostsThoughOneWouldNowDo) {
  Hear(a_);
  Hear(Host("c", {0}));
  Submit(1, 3);
  Hear(PreparedBy(Host("c", {0}), 1));
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1", "c0"));
  PauseAndResume([&] { Hear(b_); });
  EXPECT_THAT(Gpus(), ElementsAre("a0", "a1", "c0"));
}

}  // namespace
}  // namespace gradmesh::coordinator
