// Counter-based randomness: a draw is a pure function of a key and a position, so any rank can
// compute any part of a sequence. Changing these functions changes every job's numbers.

#ifndef GRADMESH_COMMON_BASE_RANDOM_H_
#define GRADMESH_COMMON_BASE_RANDOM_H_

#include <cstdint>
#include <string_view>

#include "common/base/host_device.h"

namespace gradmesh {

// Returns element `index` of the SplitMix64 sequence that `key` selects. The result can serve as a
// key in turn.
GM_HOST_DEVICE uint64_t RandomBits(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Maps random bits to a uniform float strictly between 0 and 1.
GM_HOST_DEVICE float UnitFloat(uint64_t bits) {
  return (static_cast<float>(static_cast<int32_t>(bits >> 41)) + 0.5f) * 0x1p-23f;
}

// Derives an independent key for one use of randomness, such as "shuffle" or a variable's name.
inline uint64_t DeriveKey(uint64_t key, std::string_view purpose) {
  for (const char letter : purpose) key = RandomBits(key, static_cast<unsigned char>(letter));
  return RandomBits(key, 256);
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_RANDOM_H_
