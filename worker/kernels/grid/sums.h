#ifndef GRADMESH_WORKER_KERNELS_GRID_SUMS_H_
#define GRADMESH_WORKER_KERNELS_GRID_SUMS_H_

#include "worker/kernels/grid/grid.h"

// Deterministic reductions over a whole grid, without atomics. Each block leaves a partial sum, a
// second kernel folds those of each target, and a third adds the totals to their destinations.
namespace gradmesh::kernels::grid {

// One launch takes at most this many targets, because they travel as kernel parameters, which are
// limited to 32 kB.
inline constexpr int kMostTargets = 64;

// No kernel sums more than two things at once.
struct Sums {
  double first;
  double second;
};

// A launch with sums needs this much scratch: a partial sum for each block, and a total for each
// target.
inline constexpr int64_t kScratchSums = int64_t{kMostTargets} * (BlockChunks::kMostBlocks + 1);

struct SumsOfThreads {
  Sums of[kThreads];
};

GM_HOST_DEVICE void Add(Sums& sums, const Sums& more) {
  sums = {sums.first + more.first, sums.second + more.second};
}

// Sets *total to the sum of work(thread) over the block. If `total` is null, it only does the work.
template <typename Block, typename Work>
GM_HOST_DEVICE void SumOverThreads(const Block& block, Sums* total, Work work) {
  Sums* const sums = block.shared().of;
  block.Each([&](int thread) { sums[thread] = work(thread); });
  if (total == nullptr) return;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    block.Each([&](int thread) {
      if (thread >= half) return;
      Add(sums[thread], sums[thread + half]);
      if (half == 1) *total = sums[0];
    });
  }
}

// Says which blocks of a launch work on which of its targets.
struct BlocksOfTargets {
  void Append(int blocks) {
    ++count;
    first[count] = first[count - 1] + blocks;
  }
  GM_HOST_DEVICE int total() const { return first[count]; }
  GM_HOST_DEVICE int TargetOf(int64_t block) const {
    return static_cast<int>(LowerBound(first, {0, count}, block + 1)) - 1;
  }

  int count = 0;
  int first[kMostTargets + 1] = {};
};

// Folds the partial sums of each target into its total, with one block for each target.
struct FoldPartials {
  using Shared = SumsOfThreads;

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t target = block.index();
    if (destinations[target] == nullptr) return;
    SumOverThreads(block, &totals[target], [&](int thread) {
      Sums sums = {};
      for (int i = blocks.first[target] + thread; i < blocks.first[target + 1]; i += kThreads) {
        Add(sums, partials[i]);
      }
      return sums;
    });
  }

  BlocksOfTargets blocks;
  // A target's destination is null if it has no sums.
  double* destinations[kMostTargets];
  const Sums* partials;
  Sums* totals;
};

// Adds the totals to their destinations. A single thread does it, because targets may share a
// destination.
struct AddTotals {
  using Shared = NothingShared;

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    block.Each([&](int thread) {
      for (int target = 0; thread == 0 && target < fold.blocks.count; ++target) {
        double* const destination = fold.destinations[target];
        if (destination == nullptr) continue;
        destination[0] += fold.totals[target].first;
        if (has_second) destination[1] += fold.totals[target].second;
      }
    });
  }

  FoldPartials fold;
  bool has_second;
};

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_SUMS_H_
