#include "worker/daemon/freeze_detector.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace gradmesh::worker {
namespace {

using enum ProcessSample::State;
using testing::HasSubstr;
using testing::Pair;

// Returns after how many whole seconds a silent rank in this state counts as frozen, and why.
std::pair<int64_t, std::string> VerdictOn(ProcessSample::State state, int work_per_sample = 0,
                                          bool uses_gpu = false) {
  FreezeDetector detector(absl::Seconds(15), uses_gpu);
  ProcessSample sample = {.state = state, .work = 1000};
  for (absl::Duration silence; silence < absl::Hours(1); silence += absl::Milliseconds(10)) {
    const auto evidence = detector.Check(absl::UnixEpoch(), absl::UnixEpoch() + silence, [&] {
      sample.work += work_per_sample;
      return sample;
    });
    if (evidence) return {absl::ToInt64Seconds(silence), *evidence};
  }
  return {-1, ""};
}

TEST(FreezeDetectorTest, ARankThatDoesNotRunIsFrozenAfterFiveSeconds) {
  EXPECT_THAT(VerdictOn(kStopped), Pair(5, HasSubstr("stopped by a signal")));
  EXPECT_THAT(VerdictOn(kStopped, 0, /*uses_gpu=*/true), Pair(5, HasSubstr("stopped")));
  EXPECT_THAT(VerdictOn(kAsleep), Pair(5, HasSubstr("none of its threads")));
}

TEST(FreezeDetectorTest, ARankThatWaitsForTheKernelOrADriverGetsLonger) {
  EXPECT_THAT(VerdictOn(kInKernel), Pair(30, HasSubstr("in the kernel")));
  EXPECT_EQ(VerdictOn(kAsleep, 0, /*uses_gpu=*/true).first, 15);
}

TEST(FreezeDetectorTest, ARankThatIsStarvedOrPagingGetsTwoMinutes) {
  EXPECT_THAT(VerdictOn(kRunnable), Pair(120, HasSubstr("although it runs")));
  for (const auto state : {kInKernel, kAsleep, kStopped}) {
    EXPECT_EQ(VerdictOn(state, /*work_per_sample=*/1).first, 120);
  }
}

TEST(FreezeDetectorTest, ShortSilencesDoNotAddUp) {
  FreezeDetector detector(absl::Seconds(15), /*uses_gpu=*/false);
  for (int64_t second = 0; second < 600; ++second) {
    EXPECT_EQ(detector.Check(absl::FromUnixSeconds(second / 5 * 5), absl::FromUnixSeconds(second),
                             [] { return ProcessSample{.state = kStopped}; }),
              std::nullopt);
  }
}

bool ComesToBe(pid_t pid, ProcessSample::State state) {
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (SampleProcess(pid).state != state) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

TEST(SampleProcessTest, SeesTheStatesOfRealProcesses) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    for (;;) pause();
  }
  const absl::Cleanup reap = [child] {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  };
  EXPECT_TRUE(ComesToBe(child, kAsleep));
  kill(child, SIGSTOP);
  ASSERT_TRUE(ComesToBe(child, kStopped));
  const int64_t stopped_work = SampleProcess(child).work;

  const ProcessSample own = SampleProcess(getpid());
  EXPECT_EQ(own.state, kRunnable);
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  while (SampleProcess(getpid()).work == own.work) ASSERT_LT(absl::Now(), deadline);
  EXPECT_EQ(SampleProcess(child).work, stopped_work);
}

}  // namespace
}  // namespace gradmesh::worker
