#ifndef GRADMESH_WORKER_KERNELS_CPU_EXACT_SUM_H_
#define GRADMESH_WORKER_KERNELS_CPU_EXACT_SUM_H_

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace gradmesh::kernels {

// Sums the magnitudes of up to 2^40 floats with no rounding, so their order does not matter.
class ExactSum {
 public:
  void Add(float term) {
    const auto bits = std::bit_cast<uint32_t>(term);
    const uint32_t exponent = bits >> 23 & 0xff;
    mantissas_[exponent] += (bits & 0x7fffff) | (exponent == 0 ? 0 : 0x800000);
  }

  void Add(const ExactSum& other) {
    for (int i = 0; i < kExponents; ++i) mantissas_[i] += other.mantissas_[i];
  }

  // Returns infinity if a term was not finite.
  double Total() const {
    if (mantissas_.back() != 0) return INFINITY;
    double total = 0;
    for (int i = 0; i < kExponents; ++i) {
      if (mantissas_[i] == 0) continue;
      total += std::ldexp(static_cast<double>(mantissas_[i]), (i == 0 ? 1 : i) - 150);
    }
    return total;
  }

 private:
  static constexpr int kExponents = 256;

  std::array<uint64_t, kExponents> mantissas_ = {};
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_EXACT_SUM_H_
