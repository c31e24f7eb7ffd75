#include "worker/rank/checkpoint/checkpoint_schedule.h"

#include "gtest/gtest.h"

namespace gradmesh::rank {
namespace {

using absl::Minutes;
using absl::Seconds;

constexpr int64_t kGigabyte = 1'000'000'000;

class CheckpointScheduleTest : public testing::Test {
 protected:
  void Begin(int64_t bytes) { schedule_ = CheckpointSchedule(spec_, bytes, now_); }

  // Advances the clock until a save is due, and returns how long that took.
  absl::Duration Train() {
    const absl::Time start = now_;
    while (!schedule_.IsDue(now_) && now_ - start < absl::Hours(24)) now_ += Seconds(1);
    return now_ - start;
  }

  void Save(const CheckpointSchedule::Save& save) {
    now_ += save.cost;
    schedule_.Record(save, now_);
  }

  v1::CheckpointSpec spec_ = [] {
    v1::CheckpointSpec spec;
    spec.set_enabled(true);
    return spec;
  }();
  absl::Time now_ = absl::FromUnixSeconds(1000);
  CheckpointSchedule schedule_{spec_, 0, now_};
};

TEST_F(CheckpointScheduleTest, CheapSavesAreThirtySecondsApart) {
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(Train(), Seconds(30));
    Save({.cost = absl::Milliseconds(5)});
  }
}

TEST_F(CheckpointScheduleTest, ALargeStateIsFirstSavedLaterButWithinTenMinutes) {
  Begin(2 * kGigabyte);
  EXPECT_EQ(Train(), Seconds(198));
  Begin(500 * kGigabyte);
  EXPECT_EQ(Train(), Minutes(10));
}

TEST_F(CheckpointScheduleTest, SavingTakesOnePercentWhateverTheGuessWas) {
  for (const int64_t bytes : {int64_t{0}, 50 * kGigabyte}) {
    for (const absl::Duration cost : {Seconds(1), Seconds(7), Seconds(90)}) {
      Begin(bytes);
      Save({.cost = cost});
      Save({.cost = cost});
      EXPECT_DOUBLE_EQ(absl::FDivDuration(cost, cost + Train()), 0.01);
    }
  }
}

TEST_F(CheckpointScheduleTest, OneSlowSaveChangesLittle) {
  Save({.cost = Minutes(20)});
  EXPECT_EQ(Train(), Minutes(2));
  for (const absl::Duration cost : {Seconds(2), Seconds(2), Minutes(20), Seconds(2)}) {
    Save({.cost = cost});
    EXPECT_EQ(Train(), Seconds(198));
  }
}

TEST_F(CheckpointScheduleTest, FailedSavesAreRetriedAndTheirCostDoesNotCount) {
  Save({.cost = Seconds(1)});
  EXPECT_EQ(schedule_.patience(), Seconds(15));
  for (const int delay : {2, 4, 8, 16, 32, 64, 128, 256, 300, 300}) {
    Save({.has_failed = true, .cost = Minutes(4)});
    EXPECT_EQ(schedule_.patience(), absl::ZeroDuration());
    EXPECT_EQ(Train(), Seconds(delay));
  }
  Save({.cost = Minutes(3)});
  EXPECT_EQ(Train(), Seconds(99));
}

TEST_F(CheckpointScheduleTest, RetriesThatHoldUpTrainingLeaveItMostOfTheTime) {
  Save({.has_failed = true, .cost = Seconds(25), .stall = Seconds(25)});
  EXPECT_EQ(Train(), Seconds(250));
}

TEST_F(CheckpointScheduleTest, StatedSecondsHoldWhateverASaveCosts) {
  spec_.set_every_seconds(5);
  Begin(50 * kGigabyte);
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(Train(), Seconds(5));
    Save({.cost = Minutes(1)});
  }
  EXPECT_EQ(schedule_.patience(), Minutes(3));
}

TEST_F(CheckpointScheduleTest, TheClockCallsForNoSaveIfStepsAreStatedOrSavingIsOff) {
  spec_.set_every_steps(100);
  Begin(0);
  Save({.cost = Seconds(1)});
  EXPECT_FALSE(schedule_.IsDue(now_ + absl::Hours(1000)));

  spec_.set_every_seconds(5);
  spec_.set_enabled(false);
  Begin(0);
  EXPECT_FALSE(schedule_.IsDue(now_ + absl::Hours(1000)));
}

}  // namespace
}  // namespace gradmesh::rank
