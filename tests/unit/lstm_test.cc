#include "worker/kernels/cpu/lstm.h"

#include <omp.h>

#include <cmath>
#include <valarray>

#include "tests/unit/simd_targets.h"

namespace gradmesh::kernels {
namespace {

constexpr int64_t kSteps = 4;
constexpr int64_t kWidth = 5;

class Problem {
 public:
  Problem(int64_t rows, int64_t units) : rows_(rows), units_(units) {
    for (size_t i = 0; i < mask_.size(); ++i) mask_[i] = RandomBits(9, i) % 4 != 0;
    for (float& weight : recurrent_) weight /= std::sqrt(static_cast<float>(units));
  }

  struct Results {
    bool operator==(const Results&) const = default;

    std::vector<float> hidden, cells, gates, of_hidden, of_cells;
  };

  Results Run() const {
    Results results = {hidden_, cells_, std::vector<float>(kSteps * rows_ * 4 * units_), of_hidden_,
                       of_cells_};
    const Lstm lstm = {kSteps,
                       rows_,
                       units_,
                       &mask_[0],
                       results.hidden.data(),
                       results.cells.data(),
                       results.gates.data()};
    LstmForward(lstm, {kWidth, x_.data(), kernel_.data(), recurrent_.data(), bias_.data()});
    LstmBackward(lstm, recurrent_.data(),
                 {of_outputs_.data(), results.of_hidden.data(), results.of_cells.data()});
    return results;
  }

  void ExpectTheDefinition() const {
    const Results got = Run();
    for (int64_t row = 0; row < rows_; ++row) {
      const auto slope = [&](Nudge nudge) {
        const double above = Objective(row, nudge);
        nudge.by = -nudge.by;
        return (above - Objective(row, nudge)) / (-2 * nudge.by);
      };
      Objective(row, {}, &got);
      const int64_t unit = row % 2 == 0 ? units_ - 1 : row % units_;
      EXPECT_NEAR(got.of_hidden[row * units_ + unit], slope({.hidden = unit}), 2e-5);
      EXPECT_NEAR(got.of_cells[row * units_ + unit], slope({.cell = unit}), 2e-5);
      const int64_t step = row % kSteps;
      for (int64_t sum = unit; sum < 4 * units_; sum += units_) {
        EXPECT_NEAR(got.gates[(step * rows_ + row) * 4 * units_ + sum],
                    slope({.step = step, .sum = sum}), 2e-5);
      }
    }
  }

  void Poison() { kernel_[0] = NAN; }

 private:
  // A small change to the initial state, or to the sum behind one gate.
  struct Nudge {
    int64_t hidden = -1;
    int64_t cell = -1;
    int64_t step = -1;
    int64_t sum = -1;
    double by = 1e-5;
  };

  // Computes one row's objective in float64. The gradients that the kernel is given are those of
  // this objective.
  double Objective(int64_t row, const Nudge& nudge, const Results* compared = nullptr) const {
    std::vector<double> h(&hidden_[row * units_], &hidden_[(row + 1) * units_]);
    std::vector<double> c(&cells_[row * units_], &cells_[(row + 1) * units_]);
    if (nudge.hidden >= 0) h[nudge.hidden] += nudge.by;
    if (nudge.cell >= 0) c[nudge.cell] += nudge.by;
    double objective = 0;
    for (int64_t step = 0; step < kSteps; ++step) {
      const int64_t position = step * rows_ + row;
      std::vector<double> sums(bias_.begin(), bias_.end());
      if (step == nudge.step) sums[nudge.sum] += nudge.by;
      for (int64_t j = 0; j < 4 * units_; ++j) {
        for (int64_t k = 0; k < kWidth; ++k) {
          sums[j] += double{x_[position * kWidth + k]} * kernel_[k * 4 * units_ + j];
        }
        for (int64_t k = 0; k < units_; ++k) sums[j] += h[k] * recurrent_[k * 4 * units_ + j];
      }
      for (int64_t u = 0; u < units_; ++u) {
        const auto gate = [&](int g) { return 1 / (1 + std::exp(-sums[g * units_ + u])); };
        if (mask_[position]) {
          c[u] = gate(1) * c[u] + gate(0) * std::tanh(sums[2 * units_ + u]);
          h[u] = gate(3) * std::tanh(c[u]);
        }
        objective += h[u] * of_outputs_[position * units_ + u];
        if (compared == nullptr) continue;
        EXPECT_NEAR(compared->hidden[(position + rows_) * units_ + u], h[u], 2e-6);
        EXPECT_NEAR(compared->cells[(position + rows_) * units_ + u], c[u], 2e-6);
      }
    }
    for (int64_t u = 0; u < units_; ++u) {
      objective += h[u] * of_hidden_[row * units_ + u] + c[u] * of_cells_[row * units_ + u];
    }
    return objective;
  }

  const int64_t rows_;
  const int64_t units_;
  std::valarray<bool> mask_ = std::valarray<bool>(kSteps * rows_);
  const std::vector<float> x_ = Noise(kSteps * rows_ * kWidth, 1);
  std::vector<float> kernel_ = Noise(kWidth * 4 * units_, 2);
  std::vector<float> recurrent_ = Noise(units_ * 4 * units_, 3);
  const std::vector<float> bias_ = Noise(4 * units_, 4);
  const std::vector<float> hidden_ = Noise((kSteps + 1) * rows_ * units_, 5);
  const std::vector<float> cells_ = Noise((kSteps + 1) * rows_ * units_, 6);
  const std::vector<float> of_outputs_ = Noise(kSteps * rows_ * units_, 7);
  const std::vector<float> of_hidden_ = Noise(rows_ * units_, 8);
  const std::vector<float> of_cells_ = Noise(rows_ * units_, 10);
};

class LstmKernel : public OnEachTarget {};

GM_INSTANTIATE_ON_EACH_TARGET(LstmKernel);

TEST_P(LstmKernel, GivesTheStatesAndSlopesOfItsDefinition) {
  for (const auto& [rows, units] : {std::pair{1, 1}, {300, 3}, {23, 16}, {9, 70}}) {
    SCOPED_TRACE(testing::Message() << rows << " rows, " << units << " units");
    Problem(rows, units).ExpectTheDefinition();
  }
}

TEST_P(LstmKernel, DoesNotDependOnTheThreads) {
  const Problem problem(29, 40);
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  const Problem::Results alone = problem.Run();
  omp_set_num_threads(3);
  EXPECT_TRUE(problem.Run() == alone);
  omp_set_num_threads(threads);
}

TEST_P(LstmKernel, DoesNotHideAWeightThatIsNotANumber) {
  Problem problem(1, 2);
  problem.Poison();
  EXPECT_TRUE(std::isnan(problem.Run().hidden[kSteps * 2]));
}

}  // namespace
}  // namespace gradmesh::kernels
