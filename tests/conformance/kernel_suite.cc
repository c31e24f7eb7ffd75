// Compares the CUDA kernels with the CPU's, on a GPU or on the double of one.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <memory>

#include "gmock/gmock.h"
#include "tests/conformance/memory.h"
#include "worker/kernels/cuda/cuda_kernels.h"

namespace gradmesh::conformance {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

// One device, with all that a test has put on it.
class Side {
 public:
  struct Contents {
    std::vector<float> floats;
    std::vector<double> sums;
  };

  explicit Side(bool is_cpu) : is_cpu_(is_cpu) {}

  const Kernels& kernels() const { return is_cpu_ ? CpuKernels() : CudaKernels(); }
  Stream stream() const { return is_cpu_ ? Stream() : TestStream(); }

  // With guards around the values, of which `skew` more come first.
  template <typename T>
  T* Put(std::vector<T> values, int skew = 0) {
    values.insert(values.begin(), kGuards + skew, T{77});
    values.insert(values.end(), kGuards, T{77});
    const auto host = std::make_shared<std::vector<T>>(std::move(values));
    const auto device = is_cpu_ ? nullptr : std::make_shared<Array<T>>(*host);
    readers_.push_back([host, device](Contents& contents) {
      const std::vector<T> now = device ? device->Read() : *host;
      if constexpr (std::is_same_v<T, float>) {
        contents.floats.insert(contents.floats.end(), now.begin(), now.end());
      }
      if constexpr (std::is_same_v<T, double>) {
        contents.sums.insert(contents.sums.end(), now.begin(), now.end());
      }
      if constexpr (std::is_same_v<T, uint16_t>) {
        contents.floats.insert(contents.floats.end(), now.begin(), now.end());
      }
    });
    return (device ? device->data() : host->data()) + kGuards + skew;
  }

  // Between `lowest` and 2 more.
  float* Noise(int64_t count, int skew = 0, float lowest = -1) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) {
      values[i] = lowest + 2 * UnitFloat(RandomBits(readers_.size(), i));
    }
    return Put(std::move(values), skew);
  }

  int64_t* Ids(int64_t count, int64_t limit) {
    std::vector<int64_t> ids(count);
    for (int64_t i = 0; i < count; ++i) {
      ids[i] = static_cast<int64_t>(RandomBits(readers_.size(), i) % limit);
    }
    return Put(std::move(ids));
  }

  Contents Read() const {
    Contents contents;
    for (const auto& read : readers_) read(contents);
    return contents;
  }

 private:
  static constexpr int kGuards = 8;

  const bool is_cpu_;
  std::vector<std::function<void(Contents&)>> readers_;
};

// With no tolerance, floats must be equal. Sums of many are added in another order, and may differ.
void ExpectAsOnCpu(const std::function<void(Side&)>& run, double tolerance = 0) {
  const auto on = [&](bool is_cpu) {
    Side side(is_cpu);
    run(side);
    return side.Read();
  };
  const Side::Contents want = on(true);
  const Side::Contents got = on(false);
  for (size_t i = 0; i < want.floats.size(); ++i) {
    const double allowed = tolerance * std::max(1.0f, std::abs(want.floats[i]));
    if (!(std::abs(got.floats[i] - want.floats[i]) <= allowed)) {
      FAIL() << "at " << i << ": " << got.floats[i] << " for " << want.floats[i];
    }
  }
  for (size_t i = 0; i < want.sums.size(); ++i) {
    ASSERT_NEAR(got.sums[i], want.sums[i], 1e-5 * want.sums[i]) << "at sum " << i;
  }
  const Side::Contents again = on(false);
  EXPECT_TRUE(again.floats == got.floats && again.sums == got.sums) << "a second run differs";
}

UpdateTarget MakeTarget(Side& side, Coverage coverage, int64_t rows, int64_t width, int skew = 0) {
  std::vector<int64_t> listed;
  for (int64_t row = 0; row < rows; ++row) {
    if (coverage == Coverage::kDense || RandomBits(width, row) % 3 == 0) listed.push_back(row);
  }
  UpdateTarget target = {.weights = side.Noise(rows * width),
                         .rows = rows,
                         .width = width,
                         .coverage = coverage,
                         .gradient = side.Noise(std::ssize(listed) * width, skew),
                         .listed_rows = side.Put(listed),
                         .listed_count = std::ssize(listed)};
  for (float*& slot : target.slots) slot = side.Noise(rows * width, 0, 5);
  return target;
}

// Empty, smaller than a Pack, odd, not aligned, and of several blocks; in each coverage.
std::vector<UpdateTarget> MakeTargets(Side& side) {
  std::vector<UpdateTarget> targets;
  for (const Coverage coverage :
       {Coverage::kDense, Coverage::kListedRows, Coverage::kZeroForRest}) {
    for (const auto& [rows, width, skew] : {std::tuple{0, 4, 0},
                                            {3, 1, 0},
                                            {4099, 1, 0},
                                            {301, 37, 0},
                                            {450, 12, 1},
                                            {450, 12, 0},
                                            {5, 3000, 0}}) {
      targets.push_back(MakeTarget(side, coverage, rows, width, skew));
    }
  }
  return targets;
}

UpdateStep StepOf(Rule rule, bool variant) {
  return {.rule = rule,
          .learning_rate = 0.1f,
          .momentum = variant ? 0.9f : 0,
          .variant = variant,
          .mean_rate = 0.1f,
          .square_rate = 0.01f,
          .epsilon = 1e-7f,
          .outer_rate = variant ? 0.5f : 1,
          .outer_epsilon = variant ? 1e-3f : 0,
          .mean_correction = 2,
          .square_correction = 3,
          .ftrl = {0.5f, 0.1f, 0.2f, 0.3f, 0.4f}};
}

// The target is the later rows of a box that cuts the columns of its variable.
void UseNarrowSlots(Side& side, UpdateTarget& target) {
  const Runs part(std::vector{target.rows + 2, target.width + 5},
                  {{1, 3}, {target.rows + 1, target.width}});
  const auto words = std::bit_cast<std::array<int64_t, sizeof part / sizeof(int64_t)>>(part);
  target.narrow_slots = {
      .key = 7,
      .part = reinterpret_cast<const Runs*>(side.Put(std::vector(words.begin(), words.end()))),
      .first = target.width};
  constexpr uint16_t kSix = 0x40c0;
  for (uint16_t*& slot : target.narrow_slots.values) {
    slot = side.Put(std::vector(target.rows * target.width, kSix));
  }
}

void UpdateAll(Side& side, const UpdateStep& step) {
  std::vector<UpdateTarget> targets = MakeTargets(side);
  double* const penalty = side.Put<double>({1});
  double* const squares = side.Put<double>({36, 49});
  for (UpdateTarget& target : targets) {
    target.gradient_squares = target.step_squares = squares;
    target.penalty = penalty;
    if (step.has_narrow_slots) UseNarrowSlots(side, target);
    if (!step.variant) continue;
    target.l1 = target.decay = target.coupled_decay = target.clip_epsilon = 0.01f;
    target.l2 = 0.02f;
    (target.width == 1 ? target.clip_value : target.clip_norm) = 0.5f;
  }
  side.kernels().Update(side.stream(), step, targets);
}

TEST(CudaKernels, EveryOptimizerGivesTheBitsOfTheCpu) {
  for (int rule = 0; rule <= static_cast<int>(Rule::kLion); ++rule) {
    for (const bool variant : {false, true}) {
      SCOPED_TRACE(testing::Message() << "rule " << rule << ", variant " << variant);
      ExpectAsOnCpu([&](Side& side) { UpdateAll(side, StepOf(static_cast<Rule>(rule), variant)); });
    }
  }
}

TEST(CudaKernels, NarrowSlotsAreRoundedAsOnTheCpu) {
  for (const Rule rule : {Rule::kSgd, Rule::kAdam, Rule::kLamb}) {
    UpdateStep step = StepOf(rule, true);
    step.has_narrow_slots = true;
    ExpectAsOnCpu([&](Side& side) { UpdateAll(side, step); });
  }
}

// Each library has its own pow, and the rule takes the difference of two of them.
TEST(CudaKernels, FtrlWithAnotherPowerIsClose) {
  UpdateStep step = StepOf(Rule::kFtrl, false);
  step.ftrl.power = 0.3f;
  ExpectAsOnCpu([&](Side& side) { UpdateAll(side, step); }, 2e-5);
}

TEST(CudaKernels, NormsAddToSumsOfTheirOwnOrToASharedOne) {
  ExpectAsOnCpu([](Side& side) {
    std::vector<UpdateTarget> targets = MakeTargets(side);
    // More than one launch takes.
    for (int rows = 1; rows < 120; ++rows) {
      targets.push_back(MakeTarget(side, Coverage::kDense, rows, 1));
    }
    double* const shared = side.Put<double>({2});
    for (size_t i = 0; i < targets.size(); ++i) {
      targets[i].l2 = i % 2 == 0 ? 0 : 0.1f;
      targets[i].gradient_squares = i % 3 == 0 ? shared : side.Put<double>({0});
      targets[i].step_squares = side.Put<double>({1, 2});
    }
    side.kernels().MeasureGradients(side.stream(), targets);
    side.kernels().MeasureSteps(side.stream(), StepOf(Rule::kLamb, false), targets);
  });
}

TEST(CudaKernels, AVariableOfMoreStretchesThanBlocksIsCovered) {
  ExpectAsOnCpu([](Side& side) {
    const int64_t count = 17'000'001;
    const UpdateTarget target = {.weights = side.Noise(count),
                                 .rows = count,
                                 .gradient = side.Noise(count),
                                 .l2 = 0.1f,
                                 .penalty = side.Put<double>({0})};
    side.kernels().Update(side.stream(), StepOf(Rule::kSgd, false), {&target, 1});
  });
}

TEST(CudaKernels, GathersRows) {
  ExpectAsOnCpu([](Side& side) {
    for (const auto& [count, width, skew] : {std::tuple{0, 4, 0},
                                             {1, 1, 0},
                                             {5000, 1, 0},
                                             {333, 19, 0},
                                             {333, 64, 0},
                                             {333, 64, 2},
                                             {3, 5000, 0}}) {
      const float* source = side.Noise(int64_t{50} * width, skew);
      const int64_t* rows = side.Ids(count, 50);
      side.kernels().GatherRows(side.stream(), source, width, rows, count,
                                side.Noise(int64_t{count} * width));
    }
  });
}

void SumSegments(Side& side, const std::vector<int64_t>& lengths, bool is_weighted) {
  std::vector<int64_t> offsets = {0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
  for (const auto& [width, skew] : {std::pair{1, 0}, {3, 0}, {8, 0}, {8, 1}, {37, 0}, {200, 0}}) {
    // Positive, so that nothing cancels.
    const Segments segments = {std::ssize(lengths), offsets.back(), side.Put(offsets),
                               side.Ids(offsets.back(), 50),
                               is_weighted ? side.Noise(offsets.back(), 0, 0) : nullptr};
    const float* source = side.Noise(int64_t{50} * width, skew, 0);
    side.kernels().SumRows(side.stream(), source, width, segments,
                           side.Noise(segments.count * width));
  }
}

TEST(CudaKernels, ShortSegmentsAreAddedInOrder) {
  std::vector<int64_t> lengths(301);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<int64_t>(i % 11);
  lengths[7] = kLongestOrderedSegment;
  for (const bool is_weighted : {false, true}) {
    ExpectAsOnCpu([&](Side& side) {
      SumSegments(side, lengths, is_weighted);
      SumSegments(side, {}, is_weighted);
      SumSegments(side, {0, 0}, is_weighted);
    });
  }
}

TEST(CudaKernels, LongSegmentsAreSharedByABlock) {
  std::vector<int64_t> mostly_short(300, 2);
  mostly_short[0] = mostly_short[299] = 1001;
  mostly_short[1] = kLongestOrderedSegment + 1;
  ExpectAsOnCpu(
      [&](Side& side) {
        SumSegments(side, mostly_short, true);
        SumSegments(side, {700, 0, 5, 300}, false);
      },
      1e-5);
}

void ForEachPart(const std::function<void(const Runs&, int64_t)>& visit) {
  const std::vector<int64_t> shape = {int64_t{1} << 33, 5, 104};
  for (const Box& box :
       {Box{{1LL << 32, 0, 0}, {21, 5, 104}}, Box{{7, 1, 30}, {90, 3, 61}},
        Box{{7, 0, 3}, {90, 5, 8}}, Box{{0, 0, 1}, {1, 1, 7}}, Box{{0, 0, 0}, {0, 5, 104}}}) {
    visit(Runs(shape, box), box.elements());
  }
}

TEST(CudaKernels, DropoutAndUniformDrawsFollowTheGlobalPosition) {
  ExpectAsOnCpu([](Side& side) {
    ForEachPart([&](const Runs& part, int64_t count) {
      side.kernels().Fill(side.stream(), {Distribution::Draw::kUniform, 1, 2}, 5, part,
                          side.Noise(count));
      float* const in = side.Noise(count);
      side.kernels().Dropout(side.stream(), 0.25f, 6, part, in, side.Noise(count, 1));
      side.kernels().Dropout(side.stream(), 0.5f, 7, part, in, in);
    });
  });
}

// Each library has its own log and cos.
TEST(CudaKernels, NormalDrawsAreClose) {
  ExpectAsOnCpu(
      [](Side& side) {
        ForEachPart([&](const Runs& part, int64_t count) {
          for (const auto draw :
               {Distribution::Draw::kNormal, Distribution::Draw::kTruncatedNormal}) {
            side.kernels().Fill(side.stream(), {draw, 0, 1}, 5, part, side.Noise(count));
          }
        });
      },
      2e-6);
}

TEST(CudaKernels, AddsPenalties) {
  ExpectAsOnCpu([](Side& side) {
    for (const auto& [count, skew] : {std::pair{0, 0}, {3, 0}, {70'001, 0}, {70'001, 3}}) {
      const float* values = side.Noise(count, skew);
      side.kernels().AddPenalty(side.stream(), values, count, 0.1f, 0.2f, side.Put<double>({1}));
    }
  });
}

TEST(CudaKernels, CountsWhatIsNotFinite) {
  std::vector<float> values(10'003, 3e38f);
  values[0] = NAN;
  values[5000] = INFINITY;
  values[10'002] = -INFINITY;
  for (const bool is_cpu : {true, false}) {
    Side side(is_cpu);
    side.kernels().CountNonFinite(side.stream(), side.Put(values), std::ssize(values),
                                  side.Put<double>({10}));
    EXPECT_THAT(side.Read().sums, testing::Contains(13));
  }
}

}  // namespace

}  // namespace gradmesh::conformance
