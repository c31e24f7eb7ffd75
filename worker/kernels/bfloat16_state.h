#ifndef GRADMESH_WORKER_KERNELS_BFLOAT16_STATE_H_
#define GRADMESH_WORKER_KERNELS_BFLOAT16_STATE_H_

#include <cstring>

#include "common/base/random.h"
#include "worker/kernels/update.h"

// Loads and stores `count` consecutive elements of optimizer state in bfloat16, on any device.
// `index` picks the state tensor. Stores round stochastically; see BFloat16State.
namespace gradmesh::kernels {

GM_HOST_DEVICE void LoadBFloat16(const BFloat16State& state, int index, int64_t element,
                                 int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t{state.values[index][element + i]} << 16;
    memcpy(out + i, &bits, sizeof bits);
  }
}

GM_HOST_DEVICE void StoreBFloat16(const BFloat16State& state, int index, int64_t element,
                                  int64_t count, const float* in) {
  const int64_t length = state.part->length();
  for (int64_t i = 0; i < count;) {
    const int64_t at = state.first + element + i;
    const int64_t run = state.part->count() == 1 ? 0 : at / length;
    const int64_t within = at - run * length;
    const int64_t end = count < i + length - within ? count : i + length - within;
    for (int64_t position = state.part->Start(run) + within; i < end; ++i, ++position) {
      uint32_t bits = 0;
      memcpy(&bits, in + i, sizeof bits);
      // Adding 16 random bits rounds up with a probability equal to the dropped fraction.
      const auto noise = static_cast<uint16_t>(RandomBits(state.key, position) >> (16 * index));
      state.values[index][element + i] = static_cast<uint16_t>((bits + noise) >> 16);
    }
  }
}

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_BFLOAT16_STATE_H_
