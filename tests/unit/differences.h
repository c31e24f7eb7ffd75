// Checks float32 kernels against a plain function in float64, and their gradients against its
// central differences.
#ifndef GRADMESH_TESTS_UNIT_DIFFERENCES_H_
#define GRADMESH_TESTS_UNIT_DIFFERENCES_H_

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "gtest/gtest.h"

namespace gradmesh::kernels {

using Singles = std::vector<float>;
using Doubles = std::vector<double>;
using Reference = std::function<Doubles(const std::vector<Doubles>&)>;

inline void ExpectClose(const Singles& got, const Doubles& want) {
  ASSERT_EQ(got.size(), want.size());
  double largest = 1;
  for (const double each : want) largest = std::max(largest, std::abs(each));
  for (size_t i = 0; i < got.size(); ++i) {
    ASSERT_NEAR(got[i], want[i], 5e-6 * largest) << "at " << i;
  }
}

// `gradients` are those of the first inputs, if `seed` is that of the result. Up to 40 elements of
// each are checked, the first and the last among them.
inline void ExpectResultAndGradients(const Reference& reference, const std::vector<Singles>& inputs,
                                     const Singles& result, const Singles& seed,
                                     const std::vector<Singles>& gradients) {
  constexpr double kStep = 1e-6;
  std::vector<Doubles> point;
  point.reserve(inputs.size());
  for (const Singles& input : inputs) point.emplace_back(input.begin(), input.end());
  ExpectClose(result, reference(point));
  for (size_t which = 0; which < gradients.size(); ++which) {
    SCOPED_TRACE(testing::Message() << "the gradient of input " << which);
    const size_t size = inputs[which].size();
    const size_t samples = std::min<size_t>(size, 40);
    Singles got;
    Doubles want;
    for (size_t sample = 0; sample < samples; ++sample) {
      const size_t i = sample * (size - 1) / std::max<size_t>(1, samples - 1);
      const auto loss_at = [&](double shift) {
        point[which][i] = inputs[which][i] + shift;
        return std::inner_product(seed.begin(), seed.end(), reference(point).begin(), 0.0);
      };
      got.push_back(gradients[which][i]);
      want.push_back((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep));
      point[which][i] = inputs[which][i];
    }
    ExpectClose(got, want);
  }
}

}  // namespace gradmesh::kernels

#endif  // GRADMESH_TESTS_UNIT_DIFFERENCES_H_
