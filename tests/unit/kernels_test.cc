#include "worker/kernels/kernels.h"

#include <omp.h>

#include <cmath>

#include "gmock/gmock.h"
#include "tests/unit/simd_targets.h"
#include "worker/kernels/id_index.h"

namespace gradmesh::kernels {
namespace {

using testing::ElementsAre;

// The shared arithmetic on single floats, as a device without vectors has it.
float Sqrt(float x) { return std::sqrt(x); }
float Pow(float x, float power) { return std::pow(x, power); }
float Min(float a, float b) { return std::min(a, b); }
float Max(float a, float b) { return std::max(a, b); }
float Sign(float x) { return static_cast<float>((x > 0) - (x < 0)); }
#include "worker/kernels/update_rules.inc"

struct Arrays {
  bool operator==(const Arrays&) const = default;

  std::vector<float> weights;
  std::array<std::vector<float>, kMostStateTensors> state;
};

struct StateAt {
  float Get(int index) const { return arrays.state[index][element]; }
  void Set(int index, float value) const { arrays.state[index][element] = value; }

  Arrays& arrays;
  int64_t element;
};

class CpuKernel : public OnEachTarget {
 protected:
  void ExpectUpdateMatchesScalars(const UpdateStep& step, Coverage coverage, int64_t width) {
    constexpr int64_t kRows = 1500;
    std::vector<int64_t> listed;
    for (int64_t row = 0; row < kRows; ++row) {
      if (coverage == Coverage::kDense || RandomBits(1, row) % 3 == 0) listed.push_back(row);
    }
    const std::vector<float> gradients = Noise(std::ssize(listed) * width, 2);
    Arrays got = {Noise(kRows * width, 3)};
    for (int index = 0; index < kMostStateTensors; ++index) {
      got.state[index] = Noise(kRows * width, 4 + index, 5);
    }
    Arrays want = got;

    double penalty = 0;
    std::array<double, 2> squares = {36, 36};
    UpdateTarget target = {.weights = got.weights.data(),
                           .rows = kRows,
                           .width = width,
                           .coverage = coverage,
                           .gradient = gradients.data(),
                           .listed_rows = listed.data(),
                           .listed_count = std::ssize(listed),
                           .l1 = 0.01f,
                           .l2 = 0.02f,
                           .penalty = &penalty,
                           .decay = 0.01f,
                           .clip_norm = 3,
                           .gradient_squares = &squares[0],
                           .step_squares = &squares[0]};
    for (int index = 0; index < kMostStateTensors; ++index) {
      target.state[index] = got.state[index].data();
    }
    kernels_.Update({}, step, {&target, 1});

    double want_penalty = 0;
    for (int64_t element = 0; element < kRows * width; ++element) {
      const auto row = std::ranges::equal_range(listed, element / width);
      if (row.empty() && coverage == Coverage::kListedRows) continue;
      float gradient =
          row.empty() ? 0 : gradients[(row.begin() - listed.begin()) * width + element % width];
      float& weight = want.weights[element];
      want_penalty += 0.01 * std::abs(weight) + 0.02 * weight * weight;
      Penalize(target.l1, target.l2, weight, gradient);
      gradient *= 0.5f;
      weight -= weight * 0.01f;
      weight = WithRule(step.rule, [&](auto rule) {
        return rule.Apply(step, weight, gradient, StateAt{want, element});
      });
    }
    EXPECT_TRUE(got == want) << "rule " << static_cast<int>(step.rule) << ", width " << width;
    EXPECT_NEAR(penalty, want_penalty, 1e-5 * want_penalty);
  }

  const Kernels& kernels_ = CpuKernels();
};

GM_INSTANTIATE_ON_EACH_TARGET(CpuKernel);

TEST_P(CpuKernel, UpdatesGiveTheBitsOfScalarArithmetic) {
  for (const Rule rule : {Rule::kSgd, Rule::kAdagrad, Rule::kRmsprop, Rule::kAdam, Rule::kAdadelta,
                          Rule::kFtrl, Rule::kLamb, Rule::kLion}) {
    for (const Coverage coverage :
         {Coverage::kDense, Coverage::kListedRows, Coverage::kZeroForRest}) {
      for (const int64_t width : {1, 37}) {
        ExpectUpdateMatchesScalars({.rule = rule,
                                    .learning_rate = 0.1f,
                                    .momentum = width == 1 ? 0 : 0.9f,
                                    .variant = width > 1,
                                    .mean_rate = 0.1f,
                                    .square_rate = 0.01f,
                                    .epsilon = 1e-7f},
                                   coverage, width);
      }
    }
  }
}

TEST_P(CpuKernel, GathersAndSumsRows) {
  constexpr int64_t kWidth = 19;
  const std::vector<float> table = Noise(4 * kWidth, 1);
  const std::vector<int64_t> rows = {3, 0, 3};
  const std::vector<int64_t> offsets = {0, 2, 2, 3};
  const std::vector<float> weights = {2, -1, 0.5f};
  std::vector<float> gathered(3 * kWidth + 1, NAN);
  std::vector<float> sums = gathered;
  kernels_.GatherRows({}, table.data(), kWidth, rows.data(), 3, gathered.data());
  kernels_.SumRows({}, table.data(), kWidth, {3, 3, offsets.data(), rows.data(), weights.data()},
                   sums.data());
  for (int64_t i = 0; i < kWidth; ++i) {
    EXPECT_EQ(gathered[kWidth + i], table[i]);
    EXPECT_EQ(sums[i], 2 * table[3 * kWidth + i] - table[i]);
    EXPECT_EQ(sums[kWidth + i], 0);
    EXPECT_EQ(sums[2 * kWidth + i], 0.5f * table[3 * kWidth + i]);
  }
  EXPECT_TRUE(std::isnan(gathered.back()) && std::isnan(sums.back()));
}

TEST_P(CpuKernel, ARandomValueFollowsFromItsGlobalPosition) {
  const std::vector<int64_t> shape = {900, 101};
  const Box part = {{7, 30}, {890, 61}};
  const Distribution normal = {Distribution::Kind::kTruncatedNormal, 1, 2};
  std::vector<float> filled(part.elements());
  std::vector<float> dropped(part.elements(), 1);
  kernels_.Fill({}, normal, 5, Runs(shape, part), filled.data());
  kernels_.Dropout({}, 0.25f, 6, Runs(shape, part), dropped.data(), dropped.data());
  for (int64_t i = 0; i < part.elements(); ++i) {
    const int64_t position = (7 + i / 61) * 101 + 30 + i % 61;
    ASSERT_EQ(filled[i], SampleElement(normal, 5, position));
    ASSERT_EQ(dropped[i], DropoutFactor(0.25f, 6, position));
  }
  EXPECT_NEAR(std::ranges::count(dropped, 0) / static_cast<double>(part.elements()), 0.25, 0.01);
}

TEST(Kernels, ASumDoesNotDependOnTheThreads) {
  const std::vector<float> values = Noise(300'001, 1);
  std::array<double, 2> sums = {};
  for (const int i : {0, 1}) {
    omp_set_num_threads(1 + 2 * i);
    CpuKernels().AddPenalty({}, values.data(), std::ssize(values), 1, 0, &sums[i]);
  }
  EXPECT_EQ(sums[0], sums[1]);
  EXPECT_NEAR(sums[0], 150'000, 1000);
}

TEST(IdIndex, GroupsRepeatedIdsInTheOrderOfTheirPositions) {
  for (const int64_t large : {int64_t{9}, int64_t{1} << 62}) {
    const IdIndex index = IdIndex::Of(std::vector<int64_t>{large, 0, large, 4, 0});
    EXPECT_THAT(index.distinct, ElementsAre(0, 4, large));
    EXPECT_THAT(index.offsets, ElementsAre(0, 2, 3, 5));
    EXPECT_THAT(index.positions, ElementsAre(1, 4, 3, 0, 2));
    EXPECT_THAT(index.groups, ElementsAre(2, 0, 2, 1, 0));
  }
  EXPECT_THAT(IdIndex::Of({}).offsets, ElementsAre(0));
  EXPECT_THAT(IdIndex::Of(std::vector<int64_t>{3, -1}).distinct, ElementsAre(-1, 3));
}

}  // namespace
}  // namespace gradmesh::kernels
