#include "worker/daemon/report_budget.h"

#include <algorithm>
#include <random>
#include <utility>

namespace gradmesh::worker {
namespace {

void KeepSomeShards(v1::AttemptReport& attempt, size_t budget, std::mt19937_64& random) {
  auto& shards = *attempt.mutable_saved();
  std::shuffle(shards.pointer_begin(), shards.pointer_end(), random);
  int kept = 0;
  for (size_t bytes = 0; kept < shards.size() && bytes < budget; ++kept) {
    bytes += shards[kept].ByteSizeLong();
  }
  if (kept == shards.size()) return;
  shards.DeleteSubrange(kept, shards.size() - kept);
  // The coordinator takes a success to mean that it has heard of all the rank's shards.
  auto& outcomes = *attempt.mutable_outcomes();
  for (int i = outcomes.size(); i-- > 0;) {
    if (!outcomes[i].has_failure()) outcomes.DeleteSubrange(i, 1);
  }
}

}  // namespace

void FitToBudget(v1::WorkerReport& report, size_t budget) {
  if (report.ByteSizeLong() <= budget) return;
  std::mt19937_64 random(report.sequence());
  auto& attempts = *report.mutable_attempts();
  std::shuffle(attempts.pointer_begin(), attempts.pointer_end(), random);
  size_t used = 0;
  bool has_large_one = false;
  for (v1::AttemptReport& attempt : attempts) {
    if (const size_t bytes = attempt.ByteSizeLong(); used + bytes <= budget) {
      used += bytes;
    } else if (!std::exchange(has_large_one, true)) {
      KeepSomeShards(attempt, budget, random);
    } else {
      attempt.clear_records();
      attempt.clear_saved();
      attempt.clear_outcomes();
    }
  }
}

}  // namespace gradmesh::worker
