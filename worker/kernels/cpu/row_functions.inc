// The functions of a row program, each with its derivative. Include this after functions.inc.

struct ValueAndSlope {
  Floats value;
  Floats slope;
};

// Uses formula 7.1.26 of Abramowitz and Stegun for the error function, as LibTorch's vectorized
// kernels do. Its exponential is also the density that the derivative needs.
HWY_INLINE ValueAndSlope Gelu(Floats x) {
  const Floats t = 1.0f / MultiplyAdd(Abs(x), 0.3275911f * 0.70710678f, 1.0f);
  Floats series = 1.061405429f;
  for (const float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = MultiplyAdd(series, t, coefficient);
  }
  const Floats bell = hn::Exp(Tag(), (x * x * -0.5f).lanes);
  const Floats tail = series * t * bell * 0.5f;
  const Floats below = IfPositive(x, 1.0f - tail, tail);
  return {x * below, MultiplyAdd(x * 0.39894228f, bell, below)};
}

HWY_INLINE ValueAndSlope GeluTanh(Floats x) {
  constexpr float kScale = 2 * 0.79788456f;
  constexpr float kCubic = 0.044715f;
  const Floats gate = Sigmoid(x * MultiplyAdd(x * x, kScale * kCubic, kScale));
  const Floats inner_slope = MultiplyAdd(x * x, 3 * kScale * kCubic, kScale);
  return {x * gate, MultiplyAdd(x * gate * (1.0f - gate), inner_slope, gate)};
}

HWY_INLINE ValueAndSlope Softplus(Floats x) {
  const Floats small = Exp(0.0f - Abs(x));
  return {IfPositive(x, x, 0.0f) + Floats(hn::Log1p(Tag(), small.lanes)),
          IfPositive(x, 1.0f, small) / (1.0f + small)};
}

// Calls `use` with the instruction's function, which maps Floats to ValueAndSlope.
template <typename Use>
HWY_INLINE void WithFunction(const RowProgram::Instruction& instruction, Use use) {
  using enum RowProgram::Function;
  const float alpha = instruction.alpha;
  const float beta = instruction.beta;
  const auto from_value = [&](auto function, auto slope) {
    use([=](Floats x) {
      const Floats y = function(x);
      return ValueAndSlope{y, slope(y)};
    });
  };
  switch (instruction.function) {
    case kAffine:
      return use([=](Floats x) { return ValueAndSlope{x * alpha + beta, alpha}; });
    case kAbs:
      return use([](Floats x) { return ValueAndSlope{Abs(x), Sign(x)}; });
    case kCube:
      return use([](Floats x) { return ValueAndSlope{x * x * x, x * x * 3.0f}; });
    case kExp:
      return from_value([](Floats x) { return Exp(x); }, [](Floats y) { return y; });
    case kGelu:
      return use([](Floats x) { return Gelu(x); });
    case kGeluTanh:
      return use([](Floats x) { return GeluTanh(x); });
    case kLeakyRelu:
      return use([=](Floats x) {
        const Floats slope = IfPositive(x, 1.0f, alpha);
        return ValueAndSlope{x * slope, slope};
      });
    case kReciprocal:
      return from_value([](Floats x) { return 1.0f / x; }, [](Floats y) { return 0.0f - y * y; });
    case kRelu:
      return use([](Floats x) {
        return ValueAndSlope{IfPositive(x, x, 0.0f), IfPositive(x, 1.0f, 0.0f)};
      });
    case kRsqrt:
      return from_value([](Floats x) { return 1.0f / Sqrt(x); },
                        [](Floats y) { return y * y * y * -0.5f; });
    case kSigmoid:
      return from_value([](Floats x) { return Sigmoid(x); },
                        [](Floats y) { return y * (1.0f - y); });
    case kSilu:
      return use([](Floats x) {
        const Floats gate = Sigmoid(x);
        return ValueAndSlope{x * gate, gate * MultiplyAdd(x, 1.0f - gate, 1.0f)};
      });
    case kSoftplus:
      return use([](Floats x) { return Softplus(x); });
    case kSqrt:
      return from_value([](Floats x) { return Sqrt(x); }, [](Floats y) { return 0.5f / y; });
    case kSquare:
      return use([](Floats x) { return ValueAndSlope{x * x, x + x}; });
    case kTanh:
      return from_value([](Floats x) { return Tanh(x); }, [](Floats y) { return 1.0f - y * y; });
  }
}
