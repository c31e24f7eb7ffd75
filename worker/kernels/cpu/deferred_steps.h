#ifndef GRADMESH_WORKER_KERNELS_CPU_DEFERRED_STEPS_H_
#define GRADMESH_WORKER_KERNELS_CPU_DEFERRED_STEPS_H_

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "worker/kernels/cpu/exact_sum.h"
#include "worker/kernels/update.h"

namespace gradmesh::kernels {

// The steps that rows of a table in host memory still have to take with a gradient of zero.
//
// Sweeping a large table is bound by memory. So each step visits only a slice of it, and takes
// those rows through all that they have missed while they are in the cache. It repeats each step's
// own arithmetic, so no weight, slot or penalty depends on when a row catches up.
class DeferredSteps {
 public:
  // The slices of a table, and so the most steps that a row misses.
  static constexpr int kMostSteps = 16;
  // A narrower row would leave most of a vector empty.
  static constexpr int64_t kLeastWidth = 16;

  // Step n is at n % kMostSteps in these two.
  using History = std::array<std::pair<UpdateStep, UpdateTarget>, kMostSteps>;
  using Penalties = std::array<ExactSum, kMostSteps>;

  struct Lag {
    int64_t row;
    int steps;
  };

  explicit DeferredSteps(int64_t rows) : taken_(rows) {}

  // Takes on the rows that `target` does not list, and returns what is left to update now. It must
  // be the same table each time, with float32 slots, and no norm may count those rows.
  UpdateTarget Defer(const UpdateStep& step, UpdateTarget target);

  // Brings these rows, or all, up to date. They may repeat.
  void CatchUp(std::span<const int64_t> rows);
  void CatchUpAll();

  // For each further step that all rows have taken, the penalty of those that it did not list.
  std::vector<double> TakePenalties() { return std::exchange(penalties_, {}); }

 private:
  void CatchUpSlice(Range rows);
  // Counts the row as up to date, and adds it to `lags` if it is not.
  void Claim(int64_t row, std::vector<Lag>& lags);
  void Replay(std::span<const Lag> lags);
  void Complete(int64_t steps);

  History history_;
  int64_t steps_ = 0;
  int64_t complete_steps_ = 0;
  // For each row, its steps modulo 256.
  std::vector<uint8_t> taken_;
  // For each thread.
  std::vector<Penalties> partial_penalties_;
  std::vector<double> penalties_;
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_DEFERRED_STEPS_H_
