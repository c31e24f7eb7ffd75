#ifndef GRADMESH_WORKER_KERNELS_RANDOM_VALUES_H_
#define GRADMESH_WORKER_KERNELS_RANDOM_VALUES_H_

#include <cmath>
#include <cstdint>

#include "common/base/random.h"

// Computes single elements of initial weights and dropout masks, on any device. Each is a function
// of a key and the element's global position, so it is the same on any mesh.
namespace gradmesh::kernels {

// An element is offset + scale * sample. A uniform sample lies between -1 and 1, and a truncated
// normal one between -2 and 2.
struct Distribution {
  enum class Kind { kZero, kUniform, kNormal, kTruncatedNormal };

  Kind kind = Kind::kZero;
  float offset = 0;
  float scale = 0;
};

// Returns a standard normal sample, by the Box-Muller transform.
GM_HOST_DEVICE float UnitNormal(uint64_t bits) {
  return sqrtf(-2 * logf(UnitFloat(bits))) * cosf(6.2831853f * UnitFloat(bits << 32));
}

GM_HOST_DEVICE float SampleElement(const Distribution& from, uint64_t key, int64_t element) {
  uint64_t bits = RandomBits(key, element);
  float sample = 0;
  if (from.kind == Distribution::Kind::kUniform) {
    sample = 2 * UnitFloat(bits) - 1;
  } else if (from.kind != Distribution::Kind::kZero) {
    sample = UnitNormal(bits);
    while (from.kind == Distribution::Kind::kTruncatedNormal && fabsf(sample) > 2) {
      bits = RandomBits(bits, 0);
      sample = UnitNormal(bits);
    }
  }
  return from.offset + from.scale * sample;
}

GM_HOST_DEVICE float DropoutFactor(float rate, uint64_t key, int64_t element) {
  return static_cast<float>(UnitFloat(RandomBits(key, element)) >= rate) * (1 / (1 - rate));
}

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_RANDOM_VALUES_H_
