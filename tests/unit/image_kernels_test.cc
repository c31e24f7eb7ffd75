// Tests the small products, and the convolutions and batch norms of the CPU.
#include <omp.h>
#include <cmath>
#include <vector>

#include "tests/unit/differences.h"
#include "tests/unit/simd_targets.h"
#include "worker/kernels/cpu/batch_norm.h"
#include "worker/kernels/cpu/convolution.h"
#include "worker/kernels/cpu/product.h"

namespace gradmesh::kernels {
namespace {

class SmallProducts : public OnEachTarget {};
GM_INSTANTIATE_ON_EACH_TARGET(SmallProducts);

TEST_P(SmallProducts, CoverEveryTileAndWriteNothingBesideTheirResult) {
  constexpr int64_t kDepth = 5;
  constexpr int64_t kStride = 90;
  const Singles a = Noise(kDepth * kStride, 1);
  const Singles b = Noise(kDepth * kStride, 2);
  const Singles bias = Noise(kStride, 3);
  for (int64_t rows = 1; rows <= 14; ++rows) {
    for (int64_t columns = 1; columns < kStride; ++columns) {
      Singles c(rows * kStride, 7);
      Doubles want(c.begin(), c.end());
      Multiply({rows, columns, kDepth, 1, kStride, kStride, c.data(), kStride, bias.data(), 0},
               a.data(), b.data());
      for (int64_t i = 0; i < rows * columns; ++i) {
        double& sum = want[i / columns * kStride + i % columns] = bias[i % columns];
        for (int64_t k = 0; k < kDepth; ++k) {
          sum += a[k * kStride + i / columns] * b[k * kStride + i % columns];
        }
      }
      ExpectClose(c, want);
    }
  }
}

Doubles PlainConvolution(const Convolution& shape, const std::vector<Doubles>& inputs) {
  const auto& [down, across] = shape.axes;
  Doubles y(down.output * across.output * shape.rows * shape.outputs);
  for (int64_t i = 0; i < std::ssize(y); ++i) {
    const int64_t output = i % shape.outputs;
    const int64_t row = i / shape.outputs % shape.rows;
    const int64_t pixel = i / shape.outputs / shape.rows;
    y[i] = inputs[2][output];
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      const int64_t h =
          pixel / across.output * down.stride + tap / across.window * down.dilation - down.padding;
      const int64_t w = pixel % across.output * across.stride +
                        tap % across.window * across.dilation - across.padding;
      if (h < 0 || h >= down.input || w < 0 || w >= across.input) continue;
      for (int64_t c = 0; c < shape.inputs; ++c) {
        y[i] += inputs[0][((h * across.input + w) * shape.rows + row) * shape.inputs + c] *
                inputs[1][(output * shape.inputs + c) * shape.taps() + tap];
      }
    }
  }
  return y;
}

class Convolutions : public OnEachTarget {};
GM_INSTANTIATE_ON_EACH_TARGET(Convolutions);

TEST_P(Convolutions, AgreeWithThePlainSumOnAnyNumberOfThreads) {
  // The first has more channels than a block, and the last reads only some pixels.
  for (const Convolution& shape : {Convolution{2, 131, 130, {{{2, 2, 3, 1, 1}, {1, 1, 3, 1, 1}}}},
                                   Convolution{7, 5, 3, {{{7, 3, 3, 2, 1, 2}, {6, 5, 2}}}},
                                   Convolution{50, 3, 4, {{{4, 2, 1, 2}, {5, 3, 1, 2}}}}}) {
    const auto& [down, across] = shape.axes;
    const Singles x = Noise(down.input * across.input * shape.rows * shape.inputs, 1);
    const Singles weights = Noise(shape.outputs * shape.inputs * shape.taps(), 2);
    const Singles bias = Noise(shape.outputs, 3);
    const Singles seed = Noise(down.output * across.output * shape.rows * shape.outputs, 4);
    const auto run = [&](int threads) {
      omp_set_num_threads(threads);
      std::vector all = {Singles(seed.size(), NAN), Singles(x.size(), NAN),
                         Singles(weights.size(), NAN)};
      Convolve(shape, x.data(), weights.data(), bias.data(), all[0].data());
      ConvolveBackward(shape, seed.data(), weights.data(), all[1].data());
      ConvolveForWeights(shape, x.data(), seed.data(), all[2].data());
      return all;
    };
    const std::vector<Singles> got = run(3);
    EXPECT_EQ(run(1), got);
    ExpectResultAndGradients(std::bind_front(PlainConvolution, shape), {x, weights, bias}, got[0],
                             seed, {got[1], got[2]});
  }
}

class BatchNorms : public OnEachTarget {};
GM_INSTANTIATE_ON_EACH_TARGET(BatchNorms);

constexpr int64_t kNormRows = 700;
constexpr int64_t kChannels = 19;

// Returns the mean and the inverse deviation of one channel.
std::pair<double, double> PlainStatistics(const Doubles& x, int64_t channel) {
  double mean = 0;
  double variance = 0;
  for (int64_t r = 0; r < kNormRows; ++r) mean += x[r * kChannels + channel] / kNormRows;
  for (int64_t r = 0; r < kNormRows; ++r) {
    variance += std::pow(x[r * kChannels + channel] - mean, 2) / kNormRows;
  }
  return {mean, 1 / std::sqrt(variance)};
}

Doubles PlainBatchNorm(const std::vector<Doubles>& inputs) {
  Doubles y(inputs[0].size());
  for (int64_t c = 0; c < kChannels; ++c) {
    const auto [mean, inverse] = PlainStatistics(inputs[0], c);
    for (size_t i = c; i < y.size(); i += kChannels) {
      y[i] = std::max(0.0, (inputs[0][i] - mean) * inverse + inputs[2][c] + inputs[1][i]);
    }
  }
  return y;
}

TEST_P(BatchNorms, AgreeWithThePlainFormula) {
  const Singles x = Noise(kNormRows * kChannels, 1);
  const Singles residual = Noise(kNormRows * kChannels, 2);
  const Singles shift = Noise(kChannels, 3);
  const Singles seed = Noise(kNormRows * kChannels, 4);
  Singles mean(kChannels);
  Singles scale(kChannels);
  Singles y(x.size());
  const BatchNorm norm = {kNormRows,    kChannels, x.data(), mean.data(),
                          scale.data(), true,      y.data()};
  Doubles sums(2 * kChannels);
  SumMoments(norm, sums.data());
  for (int64_t c = 0; c < kChannels; ++c) {
    mean[c] = static_cast<float>(sums[c] / kNormRows);
    scale[c] =
        static_cast<float>(1 / std::sqrt(sums[kChannels + c] / kNormRows - mean[c] * mean[c]));
  }
  Normalize(norm, shift.data(), residual.data());
  SumGradientMoments(norm, seed.data(), sums.data());
  Singles means(2 * kChannels);
  for (int64_t c = 0; c < kChannels; ++c) {
    means[c] = static_cast<float>(sums[c] / kNormRows);
    means[kChannels + c] =
        static_cast<float>(sums[kChannels + c] / kNormRows) * scale[c] * scale[c];
  }
  std::vector<Singles> gradients(2, Singles(x.size()));
  NormalizeBackward(norm, seed.data(), means.data(), &means[kChannels], gradients[0].data(),
                    gradients[1].data());
  ExpectResultAndGradients(PlainBatchNorm, {x, residual, shift}, y, seed, gradients);
}

TEST_P(BatchNorms, KeepASmallVarianceBesideALargeMean) {
  const Singles x = Noise(kNormRows * kChannels, 1, /*lowest=*/10'000);
  Doubles sums(2 * kChannels);
  SumMoments({kNormRows, kChannels, x.data()}, sums.data());
  const double variance = sums[kChannels] / kNormRows - std::pow(sums[0] / kNormRows, 2);
  EXPECT_NEAR(1 / std::sqrt(variance), PlainStatistics({x.begin(), x.end()}, 0).second, 1e-5);
}

}  // namespace
}  // namespace gradmesh::kernels
