#ifndef GRADMESH_TESTS_UNIT_SIMD_TARGETS_H_
#define GRADMESH_TESTS_UNIT_SIMD_TARGETS_H_

#include <cstdint>
#include <vector>

#include "common/base/random.h"
#include "gtest/gtest.h"
#include "hwy/highway.h"
#include "hwy/targets.h"

namespace gradmesh::kernels {

inline std::vector<float> Noise(int64_t count, uint64_t key, float lowest = -1) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = lowest + 2 * UnitFloat(RandomBits(key, i));
  return values;
}

// Each test runs on every instruction set that this host has.
class OnEachTarget : public testing::TestWithParam<int64_t> {
 protected:
  OnEachTarget() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~OnEachTarget() override { hwy::SetSupportedTargetsForTest(0); }
};

#define GM_INSTANTIATE_ON_EACH_TARGET(suite)                                                       \
  INSTANTIATE_TEST_SUITE_P(Kernels, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& info) { return hwy::TargetName(info.param); })

}  // namespace gradmesh::kernels

#endif  // GRADMESH_TESTS_UNIT_SIMD_TARGETS_H_
