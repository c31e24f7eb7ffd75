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

// The CPU or the GPU, with all the arrays that a test has put on it.
class TestDevice {
 public:
  struct Contents {
    std::vector<float> floats;
    std::vector<double> sums;
  };

  explicit TestDevice(bool is_cpu) : is_cpu_(is_cpu) {}

  const Kernels& kernels() const { return is_cpu_ ? CpuKernels() : CudaKernels(); }
  Stream stream() const { return is_cpu_ ? Stream() : TestStream(); }

  // Copies the values to the device between guard elements, which reveal writes out of bounds.
  // `skew` more guards come first, to misalign the array.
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

  // Returns an array of random values between `lowest` and `lowest` + 2.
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

// Runs `run` on both devices and compares their arrays. With no tolerance, floats must be equal.
// Long sums are added in another order, and may differ.
void ExpectAsOnCpu(const std::function<void(TestDevice&)>& run, double tolerance = 0) {
  const auto on = [&](bool is_cpu) {
    TestDevice device(is_cpu);
    run(device);
    return device.Read();
  };
  const TestDevice::Contents want = on(true);
  const TestDevice::Contents got = on(false);
  for (size_t i = 0; i < want.floats.size(); ++i) {
    const double allowed = tolerance * std::max(1.0f, std::abs(want.floats[i]));
    if (!(std::abs(got.floats[i] - want.floats[i]) <= allowed)) {
      FAIL() << "at " << i << ": " << got.floats[i] << " for " << want.floats[i];
    }
  }
  for (size_t i = 0; i < want.sums.size(); ++i) {
    ASSERT_NEAR(got.sums[i], want.sums[i], 1e-5 * want.sums[i]) << "at sum " << i;
  }
  const TestDevice::Contents again = on(false);
  EXPECT_TRUE(again.floats == got.floats && again.sums == got.sums) << "a second run differs";
}

UpdateTarget MakeTarget(TestDevice& device, Coverage coverage, int64_t rows, int64_t width,
                        int skew = 0) {
  std::vector<int64_t> listed;
  for (int64_t row = 0; row < rows; ++row) {
    if (coverage == Coverage::kDense || RandomBits(width, row) % 3 == 0) listed.push_back(row);
  }
  UpdateTarget target = {.weights = device.Noise(rows * width),
                         .rows = rows,
                         .width = width,
                         .coverage = coverage,
                         .gradient = device.Noise(std::ssize(listed) * width, skew),
                         .listed_rows = device.Put(listed),
                         .listed_count = std::ssize(listed)};
  for (float*& tensor : target.state) tensor = device.Noise(rows * width, 0, 5);
  return target;
}

// Returns targets of each coverage that are empty, smaller than a Pack, odd, misaligned, or several
// blocks long.
std::vector<UpdateTarget> MakeTargets(TestDevice& device) {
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
      targets.push_back(MakeTarget(device, coverage, rows, width, skew));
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
void UseBFloat16State(TestDevice& device, UpdateTarget& target) {
  const Runs part(std::vector{target.rows + 2, target.width + 5},
                  {{1, 3}, {target.rows + 1, target.width}});
  const auto words = std::bit_cast<std::array<int64_t, sizeof part / sizeof(int64_t)>>(part);
  target.bfloat16_state = {
      .key = 7,
      .part = reinterpret_cast<const Runs*>(device.Put(std::vector(words.begin(), words.end()))),
      .first = target.width};
  constexpr uint16_t kSix = 0x40c0;
  for (uint16_t*& tensor : target.bfloat16_state.values) {
    tensor = device.Put(std::vector(target.rows * target.width, kSix));
  }
}

void UpdateAll(TestDevice& device, const UpdateStep& step) {
  std::vector<UpdateTarget> targets = MakeTargets(device);
  double* const penalty = device.Put<double>({1});
  double* const squares = device.Put<double>({36, 49});
  for (UpdateTarget& target : targets) {
    target.gradient_squares = target.step_squares = squares;
    target.penalty = penalty;
    if (step.has_bfloat16_state) UseBFloat16State(device, target);
    if (!step.variant) continue;
    target.l1 = target.decay = target.coupled_decay = target.clip_epsilon = 0.01f;
    target.l2 = 0.02f;
    (target.width == 1 ? target.clip_value : target.clip_norm) = 0.5f;
  }
  device.kernels().Update(device.stream(), step, targets);
}

TEST(CudaKernels, EveryOptimizerGivesTheBitsOfTheCpu) {
  for (int rule = 0; rule <= static_cast<int>(Rule::kLion); ++rule) {
    for (const bool variant : {false, true}) {
      SCOPED_TRACE(testing::Message() << "rule " << rule << ", variant " << variant);
      ExpectAsOnCpu(
          [&](TestDevice& device) { UpdateAll(device, StepOf(static_cast<Rule>(rule), variant)); });
    }
  }
}

TEST(CudaKernels, BFloat16StateIsRoundedAsOnTheCpu) {
  for (const Rule rule : {Rule::kSgd, Rule::kAdam, Rule::kLamb}) {
    UpdateStep step = StepOf(rule, true);
    step.has_bfloat16_state = true;
    ExpectAsOnCpu([&](TestDevice& device) { UpdateAll(device, step); });
  }
}

// Each library has its own pow, and the rule takes the difference of two of them.
TEST(CudaKernels, FtrlWithAnotherPowerIsClose) {
  UpdateStep step = StepOf(Rule::kFtrl, false);
  step.ftrl.power = 0.3f;
  ExpectAsOnCpu([&](TestDevice& device) { UpdateAll(device, step); }, 2e-5);
}

TEST(CudaKernels, NormsAddToSumsOfTheirOwnOrToASharedOne) {
  ExpectAsOnCpu([](TestDevice& device) {
    std::vector<UpdateTarget> targets = MakeTargets(device);
    // These targets are more than one launch can take.
    for (int rows = 1; rows < 120; ++rows) {
      targets.push_back(MakeTarget(device, Coverage::kDense, rows, 1));
    }
    double* const shared = device.Put<double>({2});
    for (size_t i = 0; i < targets.size(); ++i) {
      targets[i].l2 = i % 2 == 0 ? 0 : 0.1f;
      targets[i].gradient_squares = i % 3 == 0 ? shared : device.Put<double>({0});
      targets[i].step_squares = device.Put<double>({1, 2});
    }
    device.kernels().MeasureGradients(device.stream(), targets);
    device.kernels().MeasureSteps(device.stream(), StepOf(Rule::kLamb, false), targets);
  });
}

TEST(CudaKernels, AVariableTooLargeForTheShortestChunksIsCovered) {
  ExpectAsOnCpu([](TestDevice& device) {
    const int64_t count = 17'000'001;
    const UpdateTarget target = {.weights = device.Noise(count),
                                 .rows = count,
                                 .gradient = device.Noise(count),
                                 .l2 = 0.1f,
                                 .penalty = device.Put<double>({0})};
    device.kernels().Update(device.stream(), StepOf(Rule::kSgd, false), {&target, 1});
  });
}

TEST(CudaKernels, GathersRows) {
  ExpectAsOnCpu([](TestDevice& device) {
    for (const auto& [count, width, skew] : {std::tuple{0, 4, 0},
                                             {1, 1, 0},
                                             {5000, 1, 0},
                                             {333, 19, 0},
                                             {333, 64, 0},
                                             {333, 64, 2},
                                             {3, 5000, 0}}) {
      const float* source = device.Noise(int64_t{50} * width, skew);
      const int64_t* rows = device.Ids(count, 50);
      device.kernels().GatherRows(device.stream(), source, width, rows, count,
                                  device.Noise(int64_t{count} * width));
    }
  });
}

void SumSegments(TestDevice& device, const std::vector<int64_t>& lengths, bool is_weighted) {
  std::vector<int64_t> offsets = {0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
  for (const auto& [width, skew] : {std::pair{1, 0}, {3, 0}, {8, 0}, {8, 1}, {37, 0}, {200, 0}}) {
    // The weights are positive, so that nothing cancels.
    const Segments segments = {std::ssize(lengths), offsets.back(), device.Put(offsets),
                               device.Ids(offsets.back(), 50),
                               is_weighted ? device.Noise(offsets.back(), 0, 0) : nullptr};
    const float* source = device.Noise(int64_t{50} * width, skew, 0);
    device.kernels().SumRows(device.stream(), source, width, segments,
                             device.Noise(segments.count * width));
  }
}

TEST(CudaKernels, ShortSegmentsAreAddedInOrder) {
  std::vector<int64_t> lengths(301);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = static_cast<int64_t>(i % 11);
  lengths[7] = kLongestOrderedSegment;
  for (const bool is_weighted : {false, true}) {
    ExpectAsOnCpu([&](TestDevice& device) {
      SumSegments(device, lengths, is_weighted);
      SumSegments(device, {}, is_weighted);
      SumSegments(device, {0, 0}, is_weighted);
    });
  }
}

TEST(CudaKernels, LongSegmentsAreSharedByABlock) {
  std::vector<int64_t> mostly_short(300, 2);
  mostly_short[0] = mostly_short[299] = 1001;
  mostly_short[1] = kLongestOrderedSegment + 1;
  ExpectAsOnCpu(
      [&](TestDevice& device) {
        SumSegments(device, mostly_short, true);
        SumSegments(device, {700, 0, 5, 300}, false);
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

TEST(CudaKernels, DropoutAndUniformValuesFollowTheGlobalPosition) {
  ExpectAsOnCpu([](TestDevice& device) {
    ForEachPart([&](const Runs& part, int64_t count) {
      device.kernels().Fill(device.stream(), {Distribution::Kind::kUniform, 1, 2}, 5, part,
                            device.Noise(count));
      float* const in = device.Noise(count);
      device.kernels().Dropout(device.stream(), 0.25f, 6, part, in, device.Noise(count, 1));
      device.kernels().Dropout(device.stream(), 0.5f, 7, part, in, in);
    });
  });
}

// Each library has its own log and cos.
TEST(CudaKernels, NormalValuesAreClose) {
  ExpectAsOnCpu(
      [](TestDevice& device) {
        ForEachPart([&](const Runs& part, int64_t count) {
          for (const auto kind :
               {Distribution::Kind::kNormal, Distribution::Kind::kTruncatedNormal}) {
            device.kernels().Fill(device.stream(), {kind, 0, 1}, 5, part, device.Noise(count));
          }
        });
      },
      2e-6);
}

TEST(CudaKernels, AddsPenalties) {
  ExpectAsOnCpu([](TestDevice& device) {
    for (const auto& [count, skew] : {std::pair{0, 0}, {3, 0}, {70'001, 0}, {70'001, 3}}) {
      const float* values = device.Noise(count, skew);
      device.kernels().AddPenalty(device.stream(), values, count, 0.1f, 0.2f,
                                  device.Put<double>({1}));
    }
  });
}

TEST(CudaKernels, CountsWhatIsNotFinite) {
  std::vector<float> values(10'003, 3e38f);
  values[0] = NAN;
  values[5000] = INFINITY;
  values[10'002] = -INFINITY;
  for (const bool is_cpu : {true, false}) {
    TestDevice device(is_cpu);
    device.kernels().CountNonFinite(device.stream(), device.Put(values), std::ssize(values),
                                    device.Put<double>({10}));
    EXPECT_THAT(device.Read().sums, testing::Contains(13));
  }
}

}  // namespace

}  // namespace gradmesh::conformance
