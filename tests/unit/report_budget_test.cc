#include "worker/daemon/report_budget.h"

#include <set>

#include "gtest/gtest.h"

namespace gradmesh::worker {
namespace {

constexpr size_t kTestBudget = 1000;

TEST(ReportBudgetTest, LargeOutcomesTakeTurns) {
  v1::WorkerReport whole;
  for (int job = 1; job <= 5; ++job) {
    v1::AttemptReport& attempt = *whole.add_attempts();
    attempt.mutable_attempt()->set_job(job);
    attempt.add_outcomes()->mutable_prepared()->mutable_program()->add_class_names(
        std::string(2 * kTestBudget, 'x'));
  }
  std::set<int64_t> sent;
  for (int sequence = 0; sequence < 50; ++sequence) {
    v1::WorkerReport report = whole;
    report.set_sequence(sequence);
    FitToBudget(report, kTestBudget);
    EXPECT_LT(report.ByteSizeLong(), 3 * kTestBudget);
    EXPECT_EQ(report.attempts_size(), 5);
    for (const v1::AttemptReport& attempt : report.attempts()) {
      if (!attempt.outcomes().empty()) sent.insert(attempt.attempt().job());
    }
  }
  EXPECT_EQ(sent.size(), 5);
}

TEST(ReportBudgetTest, ShardsTakeTurnsAndOnlyASuccessWaitsForThem) {
  v1::WorkerReport whole;
  v1::AttemptReport& attempt = *whole.add_attempts();
  for (int rank = 0; rank < 8; ++rank) {
    attempt.add_saved()->set_rank(rank);
    attempt.mutable_saved(rank)->add_files()->set_name(std::string(kTestBudget / 2, 'x'));
  }
  attempt.add_outcomes()->mutable_trained();
  attempt.add_outcomes()->mutable_failure();
  std::set<int> sent;
  for (int sequence = 0; sequence < 50; ++sequence) {
    v1::WorkerReport report = whole;
    report.set_sequence(sequence);
    FitToBudget(report, kTestBudget);
    EXPECT_LT(report.ByteSizeLong(), 2 * kTestBudget);
    ASSERT_EQ(report.attempts(0).outcomes_size(), 1);
    EXPECT_TRUE(report.attempts(0).outcomes(0).has_failure());
    for (const v1::SavedShard& shard : report.attempts(0).saved()) sent.insert(shard.rank());
  }
  EXPECT_EQ(sent.size(), 8);
}

}  // namespace
}  // namespace gradmesh::worker
