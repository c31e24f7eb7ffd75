// Tests the instructions of row programs.
#include <omp.h>
#include <cmath>
#include <numbers>
#include <vector>

#include "tests/unit/differences.h"
#include "tests/unit/simd_targets.h"
#include "worker/kernels/cpu/row_program.h"
#include "worker/kernels/random_values.h"

namespace gradmesh::kernels {
namespace {

using Function = RowProgram::Function;
using Op = RowProgram::Op;

class RowPrograms : public OnEachTarget {};
GM_INSTANTIATE_ON_EACH_TARGET(RowPrograms);

// Runs a program with one output, and returns that and then the gradients of the first inputs.
std::vector<Singles> RunRows(const RowProgram& program, int64_t items, std::vector<Singles> inputs,
                             Singles seed, size_t differentiated) {
  std::vector<Singles> results = {Singles(seed.size(), NAN)};
  for (size_t i = 0; i < differentiated; ++i) results.emplace_back(inputs[i].size(), NAN);
  RowArguments arguments = {
      .items = items, .outputs = {{results[0].data(), seed.data()}}, .draws = {{3, 1000}}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    arguments.inputs.push_back(
        {inputs[i].data(), i < differentiated ? results[1 + i].data() : nullptr});
  }
  RunRowProgram(program, arguments);
  return results;
}

void CheckRows(const RowProgram& program, int64_t items, const std::vector<Singles>& inputs,
               size_t differentiated, const Reference& reference) {
  const Singles seed = Noise(items * program.registers[program.outputs[0]].width, 99);
  const std::vector<Singles> got = RunRows(program, items, inputs, seed, differentiated);
  ExpectResultAndGradients(reference, inputs, got[0], seed, {got.begin() + 1, got.end()});
}

RowProgram Applying(Function function, int64_t width) {
  return {
      {{width}, {width}},
      1,
      {{.op = Op::kFunction, .result = 1, .a = 0, .function = function, .alpha = 0.25f, .beta = 2}},
      {1}};
}

double PlainFunction(Function function, double x) {
  using enum Function;
  switch (function) {
    case kAffine:
      return 0.25 * x + 2;
    case kAbs:
      return std::abs(x);
    case kCube:
      return x * x * x;
    case kExp:
      return std::exp(x);
    case kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case kLeakyRelu:
      return x > 0 ? x : 0.25 * x;
    case kReciprocal:
      return 1 / x;
    case kRelu:
      return std::max(x, 0.0);
    case kRsqrt:
      return 1 / std::sqrt(x);
    case kSigmoid:
      return 1 / (1 + std::exp(-x));
    case kSilu:
      return x / (1 + std::exp(-x));
    case kSoftplus:
      return std::log1p(std::exp(x));
    case kSqrt:
      return std::sqrt(x);
    case kSquare:
      return x * x;
    case kTanh:
      return std::tanh(x);
  }
  return NAN;
}

TEST_P(RowPrograms, EachFunctionHasItsValueAndItsDerivativeAndKeepsANan) {
  for (int number = 0; number <= static_cast<int>(Function::kTanh); ++number) {
    SCOPED_TRACE(number);
    const auto function = static_cast<Function>(number);
    Singles x =
        Noise(37, 1, function == Function::kSqrt || function == Function::kRsqrt ? 0.1f : -1);
    for (float& each : x) each *= 5;
    CheckRows(Applying(function, 37), 1, {x}, 1, [&](std::vector<Doubles> point) {
      for (double& each : point[0]) each = PlainFunction(function, each);
      return point[0];
    });
    EXPECT_TRUE(std::isnan(RunRows(Applying(function, 1), 1, {{NAN}}, {1}, 0)[0][0]));
  }
}

TEST_P(RowPrograms, FunctionsSaturateAsTheyShould) {
  const auto at_extremes = [](Function function) {
    return RunRows(Applying(function, 2), 1, {{-500, 500}}, {1, 1}, 1);
  };
  EXPECT_EQ(at_extremes(Function::kExp)[0], (Singles{0, INFINITY}));
  EXPECT_EQ(at_extremes(Function::kSigmoid), (std::vector<Singles>{{0, 1}, {0, 0}}));
  for (const Function ramp :
       {Function::kGelu, Function::kGeluTanh, Function::kSilu, Function::kSoftplus}) {
    EXPECT_EQ(at_extremes(ramp), (std::vector<Singles>{{0, 500}, {0, 1}}));
  }
}

// The items are so many that several threads each take several tiles.
TEST_P(RowPrograms, TrainASmallClassifierInOnePass) {
  constexpr int64_t kItems = 900;
  constexpr int64_t kIn = 4;
  constexpr int64_t kOut = 18;
  const RowProgram program = {
      {{kIn}, {kOut * kIn, true}, {kOut, true}, {kOut, true}, {1}, {kOut}, {kOut}, {kOut}, {1}},
      5,
      {{.op = Op::kProduct,
        .result = 5,
        .a = 0,
        .b = 1,
        .c = 2,
        .depth = kIn,
        .columns = kOut,
        .is_transposed = true},
       {.op = Op::kNormalize,
        .result = 6,
        .a = 5,
        .b = 3,
        .c = 2,
        .alpha = 0.125f,
        .depth = kOut,
        .centers = true},
       {.op = Op::kDropout, .result = 7, .a = 6, .alpha = 0.25f},
       {.op = Op::kCrossEntropy, .result = 8, .a = 7, .b = 4, .depth = kOut}},
      {8}};
  Singles labels(kItems);
  for (int64_t i = 0; i < kItems; ++i) labels[i] = static_cast<float>(i % kOut);
  const auto plain = [&](const std::vector<Doubles>& point) {
    Doubles losses;
    for (int64_t i = 0; i < kItems; ++i) {
      Doubles y = point[2];
      for (int64_t j = 0; j < kOut * kIn; ++j) {
        y[j / kIn] += point[0][i * kIn + j % kIn] * point[1][j];
      }
      const double mean = std::accumulate(y.begin(), y.end(), 0.0) / kOut;
      const double variance =
          std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / kOut - mean * mean;
      double sum = 0;
      for (int64_t j = 0; j < kOut; ++j) {
        y[j] = (y[j] - mean) / std::sqrt(variance + 0.125) * point[3][j] + point[2][j];
        y[j] *= DropoutFactor(0.25f, 3, 1000 + i * kOut + j);
        sum += std::exp(y[j]);
      }
      losses.push_back(std::log(sum) - y[i % kOut]);
    }
    return losses;
  };
  omp_set_num_threads(2);
  CheckRows(program, kItems,
            {Noise(kItems * kIn, 1), Noise(kOut * kIn, 2), Noise(kOut, 3), Noise(kOut, 4), labels},
            4, plain);
}

// Computes where(mask, (x @ y) * row sums of x, x @ y / shared - 2 * 3) for matrices of 2 x 2.
TEST_P(RowPrograms, CopySumSelectAndMultiplyMatricesItemByItem) {
  constexpr int64_t kItems = 5;
  const std::vector<RowProgram::Run> by_row = {{0, 0, 2, true}, {1, 2, 2, true}};
  RowProgram program = {
      std::vector<RowProgram::Register>(13, {4}),
      4,
      {{.op = Op::kProduct, .result = 4, .a = 0, .b = 1, .depth = 2, .columns = 2},
       {.op = Op::kSum, .result = 5, .a = 0, .runs = by_row},
       {.op = Op::kCopy, .result = 6, .a = 5, .runs = by_row},
       {.op = Op::kMultiply, .result = 7, .a = 4, .b = 6},
       {.op = Op::kCopy, .result = 8, .a = 2, .runs = {{0, 0, 2}, {0, 2, 2}}},
       {.op = Op::kDivide, .result = 9, .a = 4, .b = 8},
       {.op = Op::kFill, .result = 10, .alpha = 3},
       {.op = Op::kAdd, .result = 11, .a = 9, .b = 10, .alpha = -2},
       {.op = Op::kSelect, .result = 12, .a = 7, .b = 11, .c = 3}},
      {12}};
  program.registers[2] = {2, true};
  program.registers[5] = {2};
  Singles mask(4 * kItems);
  for (size_t i = 0; i < mask.size(); i += 3) mask[i] = 1;
  const auto plain = [&](const std::vector<Doubles>& point) {
    Doubles y(mask.size());
    for (size_t i = 0; i < y.size(); ++i) {
      const double* const row = &point[0][i / 2 * 2];
      const double* const column = &point[1][i / 4 * 4 + i % 2];
      const double product = row[0] * column[0] + row[1] * column[2];
      y[i] = mask[i] != 0 ? product * (row[0] + row[1]) : product / point[2][i % 2] - 6;
    }
    return y;
  };
  CheckRows(program, kItems, {Noise(4 * kItems, 1), Noise(4 * kItems, 2), Noise(2, 3, 1), mask}, 3,
            plain);
}

TEST_P(RowPrograms, RoundToTheNearestBFloat16AndTiesToEven) {
  const RowProgram program = {{{3}, {3}, {3}},
                              1,
                              {{.op = Op::kFunction, .result = 1, .a = 0, .beta = 0x1p-8f},
                               {.op = Op::kRound, .result = 2, .a = 1}},
                              {2}};
  // These are 1, the number after it, and a NaN.
  std::vector<uint16_t> x = {0x3f80, 0x3f81, 0x7fc0};
  std::vector<uint16_t> y(3);
  std::vector<uint16_t> gradient(3);
  RunRowProgram(program, {1, {{x.data(), gradient.data(), true}}, {{y.data(), x.data(), true}}});
  EXPECT_EQ(y, (std::vector<uint16_t>{0x3f80, 0x3f82, 0x7fc0}));
  EXPECT_EQ(gradient, x);
}

}  // namespace
}  // namespace gradmesh::kernels
