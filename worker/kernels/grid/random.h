#ifndef GRADMESH_WORKER_KERNELS_GRID_RANDOM_H_
#define GRADMESH_WORKER_KERNELS_GRID_RANDOM_H_

#include "worker/kernels/grid/grid.h"
#include "worker/kernels/random_values.h"

// The GPU kernels for initializers and dropout, whose results follow from each element's position
// in a global array.
namespace gradmesh::kernels::grid {

// Computes out = map(global position, in). If `in` is null, the map gets zeros.
template <typename Map>
struct MapByPosition {
  using Shared = NothingShared;

  GM_HOST_DEVICE BlockChunks chunks() const { return BlockChunks(part.count() * part.length()); }

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const Range chunk = chunks().Of(block.index());
    const bool is_one_run = part.count() == 1;
    const bool wide = (is_one_run || part.length() % kLanes == 0) && AreAligned(in, out);
    block.Each([&](int thread) {
      ForEachPack(chunk, thread, wide, [&](int64_t at, auto pack) {
        using V = decltype(pack);
        const int64_t run = is_one_run ? 0 : at / part.length();
        int64_t position = part.Start(run) + (at - run * part.length());
        V values = in == nullptr ? V(0.0f) : V::Load(in + at);
        for (float& lane : values.lanes) lane = map(position++, lane);
        values.Store(out + at);
      });
    });
  }

  Map map;
  Runs part;
  const float* in;
  float* out;
};

struct FillMap {
  GM_HOST_DEVICE float operator()(int64_t position, float /*in*/) const {
    return SampleElement(distribution, key, position);
  }

  Distribution distribution;
  uint64_t key;
};

struct DropoutMap {
  GM_HOST_DEVICE float operator()(int64_t position, float in) const {
    return in * DropoutFactor(rate, key, position);
  }

  float rate;
  uint64_t key;
};

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_RANDOM_H_
