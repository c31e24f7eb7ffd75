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

// Defers the optimizer steps that an embedding table's untouched rows take with a gradient of zero.
// The table is in host memory. Call the methods from one thread.
//
// Updating all of a large table is bound by memory bandwidth. So each step visits only one slice of
// it, and takes those rows through all the steps that they have missed while they are in the cache.
// Each step's own arithmetic is repeated, so no weight, optimizer state or penalty depends on when
// a row catches up.
class DeferredSteps {
 public:
  // A table has this many slices, so a row misses at most this many steps.
  static constexpr int kMostSteps = 16;
  // A narrower row would leave most of a SIMD vector empty.
  static constexpr int64_t kLeastWidth = 16;

  // Both arrays keep step n at the index n % kMostSteps.
  using History = std::array<std::pair<UpdateStep, UpdateTarget>, kMostSteps>;
  using Penalties = std::array<ExactSum, kMostSteps>;

  struct Lag {
    int64_t row;
    int steps;
  };

  explicit DeferredSteps(int64_t rows) : taken_(rows) {}

  // Defers this step for the rows that `target` does not list, and returns the target that the
  // caller must update now. `target` must be the same table each time, with float32 optimizer
  // state, and no norm may count the deferred rows.
  UpdateTarget Defer(const UpdateStep& step, UpdateTarget target);

  // CatchUp brings the given rows, which may repeat, up to date. CatchUpAll does so for every row.
  void CatchUp(std::span<const int64_t> rows);
  void CatchUpAll();

  // Returns the deferred rows' penalty for each step that all rows have taken since the last call.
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
  // Each row has the number of steps that it has taken, modulo 256.
  std::vector<uint8_t> taken_;
  // Each OpenMP thread adds to its own element.
  std::vector<Penalties> partial_penalties_;
  std::vector<double> penalties_;
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_DEFERRED_STEPS_H_
