// Implements the instructions of a row program, forward and backward, for one tile of items.
#include <algorithm>
#include <cmath>
#include <utility>

#include "worker/kernels/cpu/product.h"
#include "worker/kernels/cpu/row_tile.h"
#include "worker/kernels/random_values.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_row_program.cc"
#include "hwy/foreach_target.h"
// These two headers must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/cpu/functions.inc"

#include "worker/kernels/cpu/row_functions.inc"
#include "worker/kernels/cpu/row_registers.inc"

using Op = RowProgram::Op;

// One instruction with the registers of one tile.
class Step {
 public:
  Step(RowTile& tile, size_t index)
      : tile_(tile),
        instruction_(tile.program.instructions[index]),
        result_(tile.registers[instruction_.result]),
        a_(Operand(instruction_.a)),
        b_(Operand(instruction_.b)),
        c_(Operand(instruction_.c)),
        saved_(tile.saved[index]) {}

  void Forward() {
    const auto a = At(a_.values);
    const auto b = At(b_.values);
    const auto c = At(c_.values);
    const float alpha = instruction_.alpha;
    const auto write = [this](auto term) { Write(result_.values, result_.floats, term); };
    switch (instruction_.op) {
      case Op::kFill:
        return write([=](int64_t /*i*/, auto /*lanes*/) { return Floats(alpha); });
      case Op::kCopy:
        return Spread<false>(a_.values, instruction_.a, result_.values, instruction_.result);
      case Op::kSum:
        std::fill_n(result_.values, result_.floats, 0);
        return Collect(result_.values, instruction_.result, a_.values, instruction_.a);
      case Op::kFunction:
        return ApplyFunction();
      case Op::kRound:
        return write([=](int64_t i, auto lanes) { return Rounded(a(i, lanes)); });
      case Op::kDropout:
        DrawFactors();
        return write([=, factor = At(saved_)](int64_t i, auto lanes) {
          return a(i, lanes) * factor(i, lanes);
        });
      case Op::kAdd:
        return write([=](int64_t i, auto lanes) { return a(i, lanes) + b(i, lanes) * alpha; });
      case Op::kMultiply:
        return write([=](int64_t i, auto lanes) { return a(i, lanes) * b(i, lanes); });
      case Op::kDivide:
        return write([=](int64_t i, auto lanes) { return a(i, lanes) / b(i, lanes); });
      case Op::kSelect:
        return write(
            [=](int64_t i, auto lanes) { return IfZero(c(i, lanes), b(i, lanes), a(i, lanes)); });
      case Op::kNormalize:
        return Normalize();
      case Op::kProduct:
        return MultiplyMatrices();
      case Op::kCrossEntropy:
        return CrossEntropy();
    }
  }

  void Backward() {
    if (!result_.has_gradient) return;
    const auto g = At(result_.gradient);
    const auto a = At(a_.values);
    const auto b = At(b_.values);
    const auto c = At(c_.values);
    const auto saved = At(saved_);
    const float alpha = instruction_.alpha;
    switch (instruction_.op) {
      case Op::kFill:
        return;
      case Op::kCopy:
        if (a_.gradient == nullptr) return;
        return Collect(GradientSums(a_), instruction_.a, result_.gradient, instruction_.result);
      case Op::kSum:
        return Spread<true>(result_.gradient, instruction_.result, GradientSums(a_),
                            instruction_.a);
      case Op::kFunction:
      case Op::kDropout:
        // A ReLU stops even an infinite gradient, which a product with 0 would turn into NaN.
        return AddGradient(a_, [=](int64_t i, auto lanes) {
          return IfZero(saved(i, lanes), 0.0f, g(i, lanes) * saved(i, lanes));
        });
      case Op::kRound:
        return AddGradient(a_, [=](int64_t i, auto lanes) { return Rounded(g(i, lanes)); });
      case Op::kAdd:
        AddGradient(a_, g);
        return AddGradient(b_, [=](int64_t i, auto lanes) { return g(i, lanes) * alpha; });
      case Op::kMultiply:
        AddGradient(a_, [=](int64_t i, auto lanes) { return g(i, lanes) * b(i, lanes); });
        return AddGradient(b_, [=](int64_t i, auto lanes) { return g(i, lanes) * a(i, lanes); });
      case Op::kDivide:
        AddGradient(a_, [=](int64_t i, auto lanes) { return g(i, lanes) / b(i, lanes); });
        return AddGradient(b_, [=, y = At(result_.values)](int64_t i, auto lanes) {
          return 0.0f - g(i, lanes) * (y(i, lanes) / b(i, lanes));
        });
      case Op::kSelect:
        AddGradient(a_,
                    [=](int64_t i, auto lanes) { return IfZero(c(i, lanes), 0.0f, g(i, lanes)); });
        return AddGradient(
            b_, [=](int64_t i, auto lanes) { return IfZero(c(i, lanes), g(i, lanes), 0.0f); });
      case Op::kNormalize:
        return NormalizeBackward();
      case Op::kProduct:
        return MultiplyBackward();
      case Op::kCrossEntropy:
        return CrossEntropyBackward();
    }
  }

 private:
  RowTile::Register& Operand(int index) { return index < 0 ? none_ : tile_.registers[index]; }

  int64_t StrideOf(int index) const {
    const RowProgram::Register& shape = tile_.program.registers[index];
    return shape.is_shared ? 0 : shape.width;
  }

  // Copies or adds along the runs, from the side of `Run::from` to that of `Run::to`.
  template <bool kAdds>
  void Spread(const float* from, int source, float* to, int target) const {
    const int64_t from_stride = StrideOf(source);
    const int64_t to_stride = StrideOf(target);
    for (int64_t i = 0; i < tile_.items.size(); ++i, from += from_stride, to += to_stride) {
      for (const RowProgram::Run run : instruction_.runs) {
        const auto put = [&](auto term) {
          kAdds ? Accumulate(to + run.to, run.count, term) : Write(to + run.to, run.count, term);
        };
        if (run.repeats) {
          put([one = from[run.from]](int64_t /*at*/, auto /*lanes*/) { return Floats(one); });
        } else {
          put(At(from + run.from));
        }
      }
    }
  }

  // Adds along the runs in the other direction, which is the transpose of Spread.
  void Collect(float* from, int source, const float* to, int target) const {
    const int64_t from_stride = StrideOf(source);
    const int64_t to_stride = StrideOf(target);
    // With the items inside, no load overlaps the store just before it, which would stall.
    for (const RowProgram::Run run : instruction_.runs) {
      for (int64_t i = 0; i < tile_.items.size(); ++i) {
        float* const sums = from + i * from_stride + run.from;
        const float* const terms = to + i * to_stride + run.to;
        if (run.count == 1) {
          *sums += *terms;
        } else if (run.repeats) {
          *sums += SumOver(run.count, At(terms));
        } else {
          Accumulate(sums, run.count, At(terms));
        }
      }
    }
  }

  void ApplyFunction() const {
    WithFunction(instruction_, [x = a_.values, y = result_.values, count = result_.floats,
                                slopes = a_.gradient == nullptr ? nullptr : saved_](auto function) {
      ForEachVector(count, [=](int64_t at, auto lanes) {
        const auto [value, slope] = function(lanes.Load(x + at));
        lanes.Store(value, y + at);
        if (slopes != nullptr) lanes.Store(slope, slopes + at);
      });
    });
  }

  void DrawFactors() const {
    const auto [key, first, items] = tile_.arguments.draws[instruction_.draw];
    const int64_t width = StrideOf(instruction_.a);
    const int64_t count = items == nullptr ? a_.floats : width;
    const float rate = instruction_.alpha;
    for (int64_t i = 0; i * count < a_.floats; ++i) {
      const int64_t item = tile_.items.begin + i;
      const int64_t start = first + (items == nullptr ? item : items[item]) * width;
      float* const factors = saved_ + i * count;
      for (int64_t j = 0; j < count; ++j) factors[j] = DropoutFactor(rate, key, start + j);
    }
  }

  // Keeps the normalized values, and after them the inverse deviation of each group.
  void Normalize() const {
    const int64_t size = instruction_.depth;
    const float share = 1.0f / static_cast<float>(size);
    const float* const gamma = b_.values;
    const float* const beta = c_.values;
    float* const inverses = saved_ + a_.floats;
    // Short loops let the processor overlap the sums of several groups. The second round subtracts
    // what the rounding of a large mean has left.
    const float* from = a_.values;
    for (int round = 0; round < 2 && instruction_.centers; ++round, from = saved_) {
      for (int64_t first = 0; first < a_.floats; first += size) {
        const auto x = At(from + first);
        const float mean = SumOver(size, x) * share;
        Write(saved_ + first, size, [=](int64_t i, auto lanes) { return x(i, lanes) - mean; });
      }
    }
    for (int64_t group = 0; group * size < a_.floats; ++group) {
      const auto x = At(from + group * size);
      const float squares =
          SumOver(size, [=](int64_t i, auto lanes) { return x(i, lanes) * x(i, lanes); });
      inverses[group] = 1 / std::sqrt(squares * share + instruction_.alpha);
    }
    for (int64_t group = 0; group * size < a_.floats; ++group) {
      float* const normal = saved_ + group * size;
      Write(result_.values + group * size, size,
            [=, centered = At(from + group * size), inverse = inverses[group]](int64_t i,
                                                                               auto lanes) {
              const Floats x = centered(i, lanes) * inverse;
              lanes.Store(x, normal + i);
              const Floats scaled = gamma == nullptr ? x : x * lanes.Load(gamma + i);
              return beta == nullptr ? scaled : scaled + lanes.Load(beta + i);
            });
    }
  }

  void NormalizeBackward() const {
    const int64_t size = instruction_.depth;
    const float share = 1.0f / static_cast<float>(size);
    float* const of_gamma = GradientSums(b_);
    float* const of_beta = GradientSums(c_);
    const bool adds = a_.gradient != nullptr && std::exchange(a_.has_gradient, true);
    for (int64_t group = 0; group * size < a_.floats; ++group) {
      const auto g = At(result_.gradient + group * size);
      const auto x = At(saved_ + group * size);
      if (of_beta != nullptr) Accumulate(of_beta, size, g);
      if (of_gamma != nullptr) {
        Accumulate(of_gamma, size,
                   [=](int64_t i, auto lanes) { return g(i, lanes) * x(i, lanes); });
      }
      if (a_.gradient == nullptr) continue;
      const auto of_x = [g, gamma = b_.values](int64_t i, auto lanes) {
        return gamma == nullptr ? g(i, lanes) : g(i, lanes) * lanes.Load(gamma + i);
      };
      const float offset = instruction_.centers ? SumOver(size, of_x) * share : 0;
      const float slope = share * SumOver(size, [=](int64_t i, auto lanes) {
                            return of_x(i, lanes) * x(i, lanes);
                          });
      const auto term = [=, inverse = saved_[a_.floats + group]](int64_t i, auto lanes) {
        return (of_x(i, lanes) - offset - x(i, lanes) * slope) * inverse;
      };
      float* const to = a_.gradient + group * size;
      adds ? Accumulate(to, size, term) : Write(to, size, term);
    }
  }

  // A shared b is one matrix for all rows of the tile. Otherwise each matrix has rows of its own.
  int64_t Matrices() const { return b_.floats / (instruction_.depth * instruction_.columns); }

  // Returns matrix `m` of b as [depth, columns], or as its transpose.
  const float* Matrix(int64_t m, bool is_transposed) const {
    const int64_t first = m * instruction_.depth * instruction_.columns;
    if (is_transposed == instruction_.is_transposed) return b_.values + first;
    if (StrideOf(instruction_.b) > 0) {
      const int64_t rows = is_transposed ? instruction_.depth : instruction_.columns;
      const int64_t columns = is_transposed ? instruction_.columns : instruction_.depth;
      TransposeTo(saved_ + first, b_.values + first, rows, columns, columns);
    }
    return saved_ + first;
  }

  void MultiplyMatrices() const {
    const int64_t depth = instruction_.depth;
    const int64_t columns = instruction_.columns;
    const int64_t matrices = Matrices();
    const int64_t rows = a_.floats / depth / matrices;
    for (int64_t m = 0; m < matrices; ++m) {
      Multiply({rows, columns, depth, depth, 1, columns, result_.values + m * rows * columns,
                columns, c_.values, 0},
               a_.values + m * rows * depth, Matrix(m, /*is_transposed=*/false));
    }
  }

  void MultiplyBackward() const {
    const int64_t depth = instruction_.depth;
    const int64_t columns = instruction_.columns;
    const int64_t matrices = Matrices();
    const int64_t rows = a_.floats / depth / matrices;
    if (float* const of_bias = GradientSums(c_)) {
      for (int64_t i = 0; i < rows; ++i) {
        Accumulate(of_bias, columns, At(result_.gradient + i * columns));
      }
    }
    const bool adds_to_a = a_.gradient != nullptr && std::exchange(a_.has_gradient, true);
    const bool adds_to_b = b_.gradient != nullptr && std::exchange(b_.has_gradient, true);
    for (int64_t m = 0; m < matrices; ++m) {
      const float* const g = result_.gradient + m * rows * columns;
      if (a_.gradient != nullptr) {
        float* const to = a_.gradient + m * rows * depth;
        Multiply(
            {rows, depth, columns, columns, 1, depth, to, depth, adds_to_a ? to : nullptr, depth},
            g, Matrix(m, /*is_transposed=*/true));
      }
      if (b_.gradient == nullptr) continue;
      const float* const a = a_.values + m * rows * depth;
      float* const to = b_.gradient + m * depth * columns;
      const float* const start = adds_to_b ? to : nullptr;
      if (instruction_.is_transposed) {
        Multiply({columns, depth, rows, 1, columns, depth, to, depth, start, depth}, g, a);
      } else {
        Multiply({depth, columns, rows, 1, depth, columns, to, columns, start, columns}, a, g);
      }
    }
  }

  // Keeps the derivative of each loss.
  void CrossEntropy() const {
    const int64_t classes = instruction_.depth;
    for (int64_t group = 0; group < result_.floats; ++group) {
      const float* const logits = a_.values + group * classes;
      float* const slopes = saved_ + group * classes;
      const auto label = static_cast<int64_t>(b_.values[group]);
      const float largest = LargestOf(logits, classes);
      const float sum = Exponentiate(logits, classes, largest, slopes);
      result_.values[group] = std::log(sum) - (logits[label] - largest);
      Write(slopes, classes, [=](int64_t i, auto lanes) { return lanes.Load(slopes + i) / sum; });
      slopes[label] -= 1;
    }
  }

  void CrossEntropyBackward() const {
    const int64_t classes = instruction_.depth;
    float* const sums = GradientSums(a_);
    for (int64_t group = 0; group < result_.floats && sums != nullptr; ++group) {
      Accumulate(sums + group * classes, classes,
                 [slopes = At(saved_ + group * classes), g = result_.gradient[group]](
                     int64_t i, auto lanes) { return slopes(i, lanes) * g; });
    }
  }

  RowTile& tile_;
  const RowProgram::Instruction& instruction_;
  RowTile::Register none_;
  RowTile::Register& result_;
  RowTile::Register& a_;
  RowTile::Register& b_;
  RowTile::Register& c_;
  float* const saved_;
};

// A float32 input is read, and its gradient written, where the caller has it.
void LoadInputs(RowTile& tile) {
  for (size_t r = 0; r < tile.registers.size(); ++r) {
    const auto [width, is_shared] = tile.program.registers[r];
    RowTile::Register& memory = tile.registers[r];
    memory.floats = is_shared ? width : width * tile.items.size();
    if (is_shared) continue;
    memory.has_gradient = false;
    if (std::cmp_greater_equal(r, tile.program.input_count)) continue;
    const RowArguments::Tensor& input = tile.arguments.inputs[r];
    const int64_t first = tile.items.begin * width;
    if (input.is_bfloat16) {
      Write(memory.values, memory.floats, AtBFloat16(input.values, first));
      continue;
    }
    memory.values = static_cast<float*>(input.values) + first;
    if (input.gradient != nullptr) memory.gradient = static_cast<float*>(input.gradient) + first;
  }
}

// Stores the outputs, and takes their gradients.
void ExchangeOutputs(RowTile& tile) {
  for (size_t o = 0; o < tile.program.outputs.size(); ++o) {
    RowTile::Register& memory = tile.registers[tile.program.outputs[o]];
    const RowArguments::Tensor& output = tile.arguments.outputs[o];
    const int64_t first = tile.items.begin * tile.program.registers[tile.program.outputs[o]].width;
    if (output.is_bfloat16) {
      if (output.values != nullptr) {
        WriteBFloat16(memory.values, memory.floats, output.values, first);
      }
      if (output.gradient != nullptr) AddGradient(memory, AtBFloat16(output.gradient, first));
    } else {
      if (auto* to = static_cast<float*>(output.values)) {
        Write(to + first, memory.floats, At(memory.values));
      }
      if (auto* from = static_cast<float*>(output.gradient)) AddGradient(memory, At(from + first));
    }
  }
}

void StoreGradients(RowTile& tile) {
  for (int r = 0; r < tile.program.input_count; ++r) {
    const auto [width, is_shared] = tile.program.registers[r];
    const RowArguments::Tensor& input = tile.arguments.inputs[r];
    if (is_shared || input.gradient == nullptr) continue;
    const float* const gradient = GradientSums(tile.registers[r]);
    if (input.is_bfloat16) {
      WriteBFloat16(gradient, tile.registers[r].floats, input.gradient, tile.items.begin * width);
    }
  }
}

void RunTile(RowTile& tile) {
  const size_t count = tile.program.instructions.size();
  LoadInputs(tile);
  for (size_t i = 0; i < count; ++i) Step(tile, i).Forward();
  ExchangeOutputs(tile);
  for (size_t i = count; i > 0; --i) Step(tile, i - 1).Backward();
  StoreGradients(tile);
}

}  // namespace
}  // namespace gradmesh::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels {

HWY_EXPORT(RunTile);

void RunRowTile(RowTile& tile) { HWY_DYNAMIC_DISPATCH(RunTile)(tile); }

}  // namespace gradmesh::kernels
#endif
