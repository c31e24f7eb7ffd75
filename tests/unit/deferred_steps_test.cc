#include "worker/kernels/cpu/deferred_steps.h"

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "tests/unit/simd_targets.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::kernels {
namespace {

constexpr int64_t kRows = 700;

struct Outcome {
  std::array<std::vector<float>, 1 + kMostStateTensors> arrays;
  std::vector<float> rows_read;
  std::vector<double> penalties;
};

struct Trial {
  Rule rule;
  int64_t width;
  int steps;
};

// Without `catch_up_every`, nothing is deferred and each step updates the whole table.
Outcome Train(const Trial& trial, std::optional<int> catch_up_every) {
  Outcome outcome;
  for (int a = 0; a <= kMostStateTensors; ++a) {
    outcome.arrays[a] = Noise(kRows * trial.width, a, a - 1);
  }
  DeferredSteps deferred(kRows);
  for (int step = 1; step <= trial.steps; ++step) {
    const std::vector<int64_t> read = {3, static_cast<int64_t>(RandomBits(7, step) % kRows), 3};
    deferred.CatchUp(read);
    for (const int64_t row : read) {
      outcome.rows_read.push_back(outcome.arrays[0][row * trial.width]);
    }

    std::vector<int64_t> listed;
    for (int64_t row = 0; row < kRows; ++row) {
      if (RandomBits(step, row) % 40 == 0 && step % 9 != 0) listed.push_back(row);
    }
    const std::vector<float> gradients = Noise(std::ssize(listed) * trial.width, step);
    const UpdateStep settings = {.rule = trial.rule,
                                 .learning_rate = 0.01f / static_cast<float>(1 + step % 5),
                                 .momentum = 0.5f,
                                 .variant = trial.rule == Rule::kAdam,
                                 .mean_rate = 0.1f,
                                 .square_rate = 0.01f,
                                 .epsilon = 1e-7f};
    UpdateTarget target = {
        .weights = outcome.arrays[0].data(),
        .state = {outcome.arrays[1].data(), outcome.arrays[2].data(), outcome.arrays[3].data()},
        .rows = kRows,
        .width = trial.width,
        .coverage = Coverage::kZeroForRest,
        .gradient = gradients.data(),
        .listed_rows = listed.data(),
        .listed_count = std::ssize(listed),
        .l1 = 0.01f,
        .l2 = 0.02f,
        .penalty = &outcome.penalties.emplace_back(),
        .decay = settings.learning_rate / 10};
    if (catch_up_every) target = deferred.Defer(settings, target);
    CpuKernels().Update({}, settings, {&target, 1});
    if (catch_up_every && step % *catch_up_every == 0) deferred.CatchUpAll();
  }
  deferred.CatchUpAll();
  const std::vector<double> late = deferred.TakePenalties();
  EXPECT_EQ(late.size(), catch_up_every ? trial.steps : 0);
  for (size_t i = 0; i < late.size(); ++i) outcome.penalties.at(i) += late[i];
  return outcome;
}

class Deferring : public OnEachTarget {
 protected:
  static void ExpectSameAsSweeping(const Trial& trial) {
    SCOPED_TRACE(testing::Message()
                 << "rule " << static_cast<int>(trial.rule) << ", width " << trial.width);
    const Outcome swept = Train(trial, std::nullopt);
    const Outcome deferred = Train(trial, 1000);
    EXPECT_TRUE(deferred.arrays == swept.arrays);
    EXPECT_EQ(deferred.rows_read, swept.rows_read);
    for (int i = 0; i < trial.steps; ++i) {
      EXPECT_NEAR(deferred.penalties[i], swept.penalties[i], 1e-5 * swept.penalties[i]);
    }
  }
};

GM_INSTANTIATE_ON_EACH_TARGET(Deferring);

TEST_P(Deferring, GivesTheBitsOfUpdatingEveryRowAtEachStep) {
  for (const Rule rule : {Rule::kSgd, Rule::kAdagrad, Rule::kRmsprop, Rule::kAdam, Rule::kAdadelta,
                          Rule::kFtrl, Rule::kLion}) {
    for (const int64_t width : {16, 37}) ExpectSameAsSweeping({rule, width, 40});
  }
  ExpectSameAsSweeping({Rule::kAdam, 1100, 20});
  ExpectSameAsSweeping({Rule::kAdam, 17, 300});
}

TEST_P(Deferring, NoPenaltyDependsOnWhenRowsCatchUpOrOnTheThreads) {
  const Trial trial = {Rule::kAdam, 100, 40};
  const Outcome never = Train(trial, 1000);
  const int threads = omp_get_max_threads();
  for (const int every : {1, 3, 17}) {
    omp_set_num_threads(std::min(every, 4));
    const Outcome settled = Train(trial, every);
    EXPECT_EQ(settled.penalties, never.penalties) << every;
    EXPECT_TRUE(settled.arrays == never.arrays) << every;
  }
  omp_set_num_threads(threads);
}

TEST(ExactSum, KeepsWhatAFloatWouldLose) {
  ExactSum sum;
  sum.Add(16777216.0f);
  for (int i = 0; i < 1000; ++i) sum.Add(0.125f);
  EXPECT_EQ(sum.Total(), 16777216.0 + 125);
  sum.Add(NAN);
  EXPECT_FALSE(std::isfinite(sum.Total()));
}

}  // namespace
}  // namespace gradmesh::kernels
