#ifndef GRADMESH_WORKER_KERNELS_GRID_GRID_H_
#define GRADMESH_WORKER_KERNELS_GRID_GRID_H_

#include <cmath>
#include <cstdint>

#include "common/base/box.h"

// The model in which the GPU kernels are written. It follows CUDA's blocks and threads, but also
// compiles for the host, where tests run the kernels.
//
// A kernel is a struct with `void operator()(const Block& block) const`, which runs once for each
// block of the grid, and with a type `Shared` for its shared memory. A Block offers:
//   index()     its position in the grid
//   shared()    its `Shared`, which starts uninitialized
//   Each(work)  work(thread) for each of its kThreads threads, in any order, and then a barrier
// A kernel must write nothing outside Each, so that all of a block's threads take the same path.
namespace gradmesh::kernels::grid {

inline constexpr int kThreads = 256;

struct NothingShared {};

// A vector of N floats that is loaded and stored in one instruction, with the operations of a
// float.
template <int N>
struct alignas(N * sizeof(float)) Pack {
  Pack() = default;
  GM_HOST_DEVICE Pack(float all) {  // NOLINT(google-explicit-constructor)
    for (float& lane : lanes) lane = all;
  }

  static GM_HOST_DEVICE Pack Load(const float* from) {
    return *reinterpret_cast<const Pack*>(from);
  }
  GM_HOST_DEVICE void Store(float* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  GM_HOST_DEVICE float Sum() const {
    float sum = 0;
    for (const float lane : lanes) sum += lane;
    return sum;
  }

#define GM_LANEWISE(signature, value)                 \
  friend GM_HOST_DEVICE Pack signature {              \
    Pack out;                                         \
    for (int i = 0; i < N; ++i) out.lanes[i] = value; \
    return out;                                       \
  }
  GM_LANEWISE(operator+(Pack a, Pack b), (a.lanes[i] + b.lanes[i]))
  GM_LANEWISE(operator-(Pack a, Pack b), (a.lanes[i] - b.lanes[i]))
  GM_LANEWISE(operator*(Pack a, Pack b), (a.lanes[i] * b.lanes[i]))
  GM_LANEWISE(operator/(Pack a, Pack b), (a.lanes[i] / b.lanes[i]))
  GM_LANEWISE(Min(Pack a, Pack b), (a.lanes[i] < b.lanes[i] ? a.lanes[i] : b.lanes[i]))
  GM_LANEWISE(Max(Pack a, Pack b), (a.lanes[i] > b.lanes[i] ? a.lanes[i] : b.lanes[i]))
  GM_LANEWISE(Sqrt(Pack a), sqrtf(a.lanes[i]))
  GM_LANEWISE(Pow(Pack a, float power), powf(a.lanes[i], power))
  GM_LANEWISE(Sign(Pack a), (a.lanes[i] == 0 ? 0.0f : copysignf(1, a.lanes[i])))
#undef GM_LANEWISE

  float lanes[N];
};

// The widest Pack has this many lanes.
inline constexpr int kLanes = 4;

template <typename... Pointers>
GM_HOST_DEVICE bool AreAligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % sizeof(Pack<kLanes>) == 0;
}

GM_HOST_DEVICE int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Returns the first position in `within` whose value is at least `value`, in an ascending array.
template <typename T>
GM_HOST_DEVICE int64_t LowerBound(const T* sorted, Range within, int64_t value) {
  while (within.begin < within.end) {
    const int64_t middle = within.begin + within.size() / 2;
    if (sorted[middle] < value) {
      within.begin = middle + 1;
    } else {
      within.end = middle;
    }
  }
  return within.begin;
}

// Divides an array among blocks, with one contiguous chunk for each. The division depends only on
// the count and not on the GPU, so sums are added in the same order on every GPU.
class BlockChunks {
 public:
  static constexpr int kMostBlocks = 4096;

  GM_HOST_DEVICE explicit BlockChunks(int64_t count)
      : count_(count),
        length_(kShortest * (count == 0 ? 1 : CeilDiv(count, kShortest * kMostBlocks))) {}

  GM_HOST_DEVICE int blocks() const { return static_cast<int>(CeilDiv(count_, length_)); }
  GM_HOST_DEVICE Range Of(int64_t block) const {
    return {block * length_, Lesser(count_, (block + 1) * length_)};
  }

 private:
  static constexpr int64_t kShortest = int64_t{kThreads} * kLanes * 4;

  int64_t count_;
  int64_t length_;
};

// Calls visit(element, a Pack of the width to use there) for one thread's part of a chunk.
// Neighbouring threads get neighbouring memory, so that their accesses coalesce.
template <typename Visit>
GM_HOST_DEVICE void ForEachPack(Range chunk, int thread, bool wide, Visit visit) {
  const int64_t wide_end = wide ? chunk.end - chunk.size() % kLanes : chunk.begin;
  for (int64_t at = chunk.begin + int64_t{thread} * kLanes; at < wide_end;
       at += int64_t{kThreads} * kLanes) {
    visit(at, Pack<kLanes>());
  }
  for (int64_t at = wide_end + thread; at < chunk.end; at += kThreads) visit(at, Pack<1>());
}

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_GRID_H_
